"""`accelerate` on objects that call `generate`."""

import copy
import pickle

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import trtcore
from generation_support import ONE_LAYER, Listener, causal, whisper
from support import DEVICE


def test_a_speech_pipeline_takes_one_line_and_can_be_shipped(tmp_path):
    def pipeline(model):
        vocabulary = tokenizers.models.WordLevel({f"w{each}": each for each in range(50)}, "w0")
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(vocabulary))
        tokenizer._decode_asr = lambda parts, **_: (str(parts[0]["tokens"].tolist()), {})
        ear = transformers.WhisperFeatureExtractor(
            feature_size=8, sampling_rate=160, hop_length=8, chunk_length=1, n_fft=64
        )
        return transformers.pipeline(
            "automatic-speech-recognition", model, tokenizer=tokenizer, feature_extractor=ear, device=DEVICE
        )

    def heard(pipe):
        return [
            pipe(np.sin(np.arange(150, dtype=np.float32) * pitch), generate_kwargs={"max_new_tokens": 8})
            for pitch in (0.2, 2)
        ]

    model = whisper()
    pipe, other = pipeline(model), pipeline(copy.deepcopy(model))
    expected = heard(pipe)
    handle = trtcore.accelerate(pipe, lambda: heard(pipe), verify=False)
    assert heard(pipe) == expected
    assert (handle.report.engine_calls, handle.report.missed_calls, handle.report.fallbacks) == (2, 0, [])
    trtcore.save(handle, tmp_path / "pipe.trtcore")
    other.model.name_or_path = "another/folder"
    loaded = trtcore.load(tmp_path / "pipe.trtcore", into=other)
    assert heard(other) == expected
    assert loaded.report.engine_calls == 2
    with pytest.raises(trtcore.LoadError, match="differs from what was compiled"):
        trtcore.load(tmp_path / "pipe.trtcore", into=pipeline(whisper()))


@pytest.mark.filterwarnings("ignore:trtcore. calls of")
def test_the_original_answers_what_the_generator_cannot():
    model = causal("llama", **ONE_LAYER, max_position_embeddings=16).to(DEVICE)
    twin, names, ids = copy.deepcopy(model), set(vars(model)), torch.tensor([[5, 9]], device=DEVICE)
    handle = trtcore.accelerate(model, lambda: model.generate(ids, max_new_tokens=3), verify=False)

    def is_in_engines(ids=ids, **settings):
        def streamed(each):
            each.generate(ids, streamer=(listener := Listener()), **{"max_new_tokens": 6} | settings)
            return [tokens.tolist() for tokens in listener.heard]

        before = handle.report.engine_calls
        assert streamed(model) == streamed(twin)
        return handle.report.engine_calls > before

    assert is_in_engines()
    model.generation_config.repetition_penalty = twin.generation_config.repetition_penalty = 2.0
    assert is_in_engines()
    assert not is_in_engines(max_new_tokens=20)
    assert not is_in_engines(use_cache=False)
    with torch.no_grad():
        for each in (model, twin):
            each.lm_head.weight.neg_()
    assert not is_in_engines()
    assert not is_in_engines(ids.repeat(2, 1))
    handle.update()
    assert is_in_engines(ids.repeat(2, 1))
    hook = model.register_forward_hook(lambda *_: None)
    assert not is_in_engines()
    hook.remove()
    assert b"trtcore" not in pickle.dumps(model)
    handle.restore()
    assert set(vars(model)) == names


def test_a_model_with_another_kind_of_state_is_left_to_its_parts():
    model = causal("mamba", num_hidden_layers=1).to(DEVICE)
    handle = trtcore.accelerate(model)
    model.generate(torch.tensor([[5, 9]], device=DEVICE), max_new_tokens=2)
    assert any("another kind of state" in each.reason for each in handle.report.fallbacks)
    handle.restore()
