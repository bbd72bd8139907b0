"""What a newcomer types works, or gets a message that says what to type."""

import numpy as np
import pytest
import torch
from torch import nn, randn

import trtcore
from onnx_support import model_of
from support import DEVICE, compile_unchecked


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.labels = nn.Linear(4, 2), ["no", "yes"]

    def forward(self, x):
        return self.head(x)


@pytest.fixture(scope="module")
def fast():
    return compile_unchecked(Classifier(), randn(3, 4))


@pytest.mark.parametrize(
    ("inputs", "advice"),
    [
        (np.zeros((3, 4), np.float32), "torch.from_numpy(array)."),
        ((np.zeros((3, 4)),), "torch.from_numpy(array).float()"),
        ((3, 4), "pass trtcore.Input((3, 4))."),
        (torch.Size([3, 4]), "pass trtcore.Input((3, 4))."),
        ([(3, 4)], "pass trtcore.Input((3, 4))."),
        ([(3, 4), (5,)], "pass (trtcore.Input((3, 4)), trtcore.Input((5,)))."),
        ({"x": randn(3, 4)}, "kwargs=mapping"),
        ("a sentence", "holds no tensor"),
        ([[0.5] * 4], "holds no tensor"),
        (torch.utils.data.DataLoader(randn(3, 4)), "next(iter(loader))"),
    ],
)
def test_an_example_that_is_no_tensor(inputs, advice):
    with pytest.raises(trtcore.InputError) as error:
        trtcore.compile(Classifier(), inputs)
    assert advice in str(error.value)


def test_a_shape_as_the_example_of_an_onnx_model():
    with pytest.raises(trtcore.InputError, match=r"trtcore\.Input\(\(3, 4\)\)"):
        trtcore.compile(model_of("(float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }"), (3, 4))


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("dynamic", r"trtcore\.Input\(min_shape="),
        ("dynamic_shapes", r"trtcore\.Input\(min_shape=.*torch\.export\.export"),
        ("fp16", r"precision=torch\.float16"),
        ("example_inputs", "`inputs`"),
        ("fullgraph", "fallback=False"),
    ],
)
def test_an_option_of_another_compiler(option, advice):
    with pytest.raises(TypeError, match=advice):
        trtcore.compile(Classifier(), randn(3, 4), **{option: True})


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: trtcore.compile(Classifier, randn(3, 4)), r"Classifier\(\)\.eval\(\)"),
        (lambda: trtcore.compile(Classifier().state_dict(), randn(3, 4)), "load_state_dict"),
        (lambda: trtcore.compile(randn(3, 4), Classifier()), "model comes first"),
        (lambda: trtcore.compile(torch.add, randn(2), randn(2)), r"compile\(model, \(a, b\)\)"),
        (lambda: trtcore.Input(randn(3, 4)), r"Input\(example=tensor\)"),
        (lambda: trtcore.Input((None, 4)), "min_shape, opt_shape and max_shape"),
    ],
)
def test_an_argument_in_the_wrong_place(mistake, advice):
    with pytest.raises(trtcore.InputError, match=advice):
        mistake()


@pytest.mark.parametrize(("name", "advice"), [("labels", "original model"), ("save", r"trtcore\.save\(module, path")])
def test_an_attribute_that_the_module_lacks(fast, name, advice):
    assert not hasattr(fast, name)
    with pytest.raises(AttributeError, match=f"'{name}'.*{advice}"):
        getattr(fast, name)


def test_the_first_parameter_tells_the_device_and_dtype(fast):
    first = next(fast.parameters())
    assert (first.device, first.dtype, first.numel()) == (DEVICE, torch.float32, 0)
