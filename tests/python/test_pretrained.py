"""Pretrained weights on real text and pictures. The first run downloads them."""

import pytest
import skimage.data
import timm
import torch
import transformers
from PIL import Image

import trtcore
from support import DEVICE, on_device, ranged, relative_error

TEXTS = ["The ferry leaves the harbour at dawn.", "Whisk three eggs with the sugar until they are pale.", "No."]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def encoded(name, texts):
    return dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt"))


def test_a_classifier_on_photographs():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.fromarray(each())) for each in (skimage.data.chelsea, skimage.data.coffee)])
    fast = trtcore.compile(model, ranged(*((n, 3, 224, 224) for n in (1, 2, 4))), verify=False, fallback=False)
    for batch in (images, images[:1]):
        assert relative_error(fast(batch.to(DEVICE)), model(batch)) < 1e-4


def test_an_encoder_on_padded_sentences():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokens = transformers.AutoModel.from_pretrained(name), encoded(name, TEXTS)
    ranges = {key: ranged((2, 2), (2, 8), (4, 32), example=x) for key, x in tokens.items()}
    fast = trtcore.compile(model, kwargs=ranges, verify=False, fallback=False)
    assert relative_error(fast(**on_device(tokens)).last_hidden_state, model(**tokens).last_hidden_state) < 1e-4


def test_a_model_that_half_damages():
    name = "google/flan-t5-small"
    model, tokens = transformers.T5EncoderModel.from_pretrained(name), encoded(name, TEXTS)
    fast = trtcore.compile(model, kwargs=tokens, precision=torch.float16, verify=False)
    expected = model(**tokens).last_hidden_state
    assert relative_error(fast(**on_device(tokens)).last_hidden_state, expected) < 0.01
    assert not relative_error(model.half()(**tokens).last_hidden_state, expected) < 0.01
