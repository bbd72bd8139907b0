"""The C++ signature as a Python value. tests/cpp/signature_test.cpp tests its text and its rules."""

import copy
import pickle

import pytest

from trtcore._base import _C
from trtcore._base.errors import LoadError, restoring


@pytest.fixture
def signature():
    inputs = [_C.Binding("x", "float16", ["n", 3])]
    return _C.Signature(inputs, [_C.Binding("y", "int64", ["mul(n,2)"])], [_C.Symbol("n", 1, 8, [1, 4])])


def test_a_new_signature_has_the_documented_text(signature):
    assert signature.located("cuda:1", "tensorrt").text().splitlines() == [
        "trtcore 3",
        "device cuda 1",
        "driver tensorrt",
        "cuda_graphs 1",
        "cast_inputs 0",
        "symbol n 1 8 1 4",
        "single 0 n",
        "input float16 1 2 n 3 x",
        "output int64 1 1 mul(2,n) y",
    ]


def test_copies_and_pickles_are_equal(signature):
    for value in (signature, signature.inputs[0], signature.symbols[0]):
        assert len({value, copy.deepcopy(value), pickle.loads(pickle.dumps(value, 2))}) == 1


def test_a_change_gives_a_checked_copy(signature):
    changed = signature.replace(inputs=[signature.inputs[0].replace(shape=[3, "n"])], cuda_graphs=False)
    assert changed != signature and signature.cuda_graphs and not changed.cuda_graphs
    assert (signature.sources["n"][1], changed.sources["n"][1]) == (0, 1)
    with pytest.raises(LoadError, match="no input of the signature gives the size 'n'"), restoring():
        signature.replace(inputs=[])
