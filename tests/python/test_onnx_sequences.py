"""ONNX's sequences, which the sweep of its node tests leaves out."""

import pytest
import torch
from torch import randn, tensor

import trtcore
from onnx_support import agree, model_of, same, weights
from support import assert_close, on_device, ranged


def test_sequences_as_inputs_and_outputs():
    text = """(seq(float[?]) items) => (seq(float[?]) more, float[?] all) {
        all = ConcatFromSequence <axis = 0> (items)  first = SequenceAt (items, zero)  less = Neg (first)
        more = SequenceInsert (items, less)
    }"""
    fast = trtcore.compile(
        model_of(text, zero=0), kwargs={"items": [randn(2), ranged((1,), (3,), (5,))]}, fallback=False
    )
    a, b = on_device((randn(2), randn(4)))
    assert_close(fast([a, b]), {"more": [a, b, -a], "all": torch.cat([a, b])})


def sequences(names, nodes, **constants):
    """A model that returns the sequences `names`. Its `rows` are the five rows of its input."""
    outputs = ", ".join(f"seq(float) {name}" for name in names)
    return model_of(f"(float[5, n] x) => ({outputs}) {{ rows = SplitToSequence (x) {nodes} }}", **constants)


def agree_over_a_range(model):
    same(agree(model, randn(5, 3), dims={"n": (2, 3, 6)}), model, randn(5, 6))


def test_splitting():
    nodes = """a = SplitToSequence <axis = -2, keepdims = 0> (x)
        b = SplitToSequence (x, two)
        c = SplitToSequence <keepdims = 0> (x, lengths)
        d = SplitToSequence <keepdims = 0> (x, one)
        width = Shape <start = 1> (x)  rest = Sub (width, first)  uneven = Concat <axis = 0> (first, rest)
        e = SplitToSequence <axis = 1> (x, uneven)"""
    agree_over_a_range(sequences(["rows", *"abcde"], nodes, one=1, two=2, first=[1], lengths=[1, 0, 4]))


def test_erasing_and_inserting_leave_their_operand_as_it_was():
    nodes = """a = SequenceErase (rows)  b = SequenceErase (rows, zero)  c = SequenceErase (rows, back)
        d = SequenceInsert (rows, x, back)  lone = SequenceConstruct (x)  e = SequenceErase (lone)"""
    agree_over_a_range(sequences(["rows", *"abcde"], nodes, zero=0, back=-2))


def test_mapping_with_a_second_sequence_a_tensor_and_outer_values():
    body = """item (float[1, n] row, float[1, n] twin, float[5, n] all) => (float[5, n] sum, float[2, n] product) {
        scaled = Mul (row, twin)  sum = Add (scaled, all)  mixed = Sub (x, row)  product = MatMul (w, mixed)
    }"""
    nodes = f"""squashed = Tanh (x)  twins = SplitToSequence (squashed)  none = SequenceEmpty ()
        a, b = SequenceMap <body = {body}> (rows, twins, x)  c, d = SequenceMap <body = {body}> (none, none, x)"""
    agree_over_a_range(sequences("abcd", nodes, **weights(w=(2, 5))))


@pytest.mark.parametrize("node", ["SequenceErase (rows, at)", "SequenceInsert (rows, x, at)"])
@pytest.mark.parametrize("at", [6, -6])
def test_a_position_out_of_range_is_refused(node, at):
    with pytest.raises(trtcore.InputError, match=r"'change'.* out of range"):
        trtcore.compile(sequences("y", f"[change] y = {node}", at=at), [randn(5, 3)], verify=False)


def test_a_sequence_of_changing_length_stays_in_onnx_runtime():
    nodes = "columns = SplitToSequence <axis = 1> (x)  fewer = SequenceErase (columns, at)"
    text = f"(float[5, n] x, int64 at) => (float[?, 1] y) {{ {nodes} y = ConcatFromSequence <axis = 0> (fewer) }}"
    fast = agree(model := model_of(text), randn(5, 3), tensor(1), dims={"n": (2, 3, 6)}, whole=False)
    same(fast, model, randn(5, 6), tensor(-2))


@pytest.mark.parametrize(
    "node, reason",
    [("SplitToSequence <axis = 1> (x)", "change from call to call"), ("SplitToSequence (x, too_few)", "splitting")],
)
def test_a_sequence_from_onnx_runtime_cannot_be_returned(node, reason):
    with pytest.raises(trtcore.UnsupportedError, match=f"'y' cannot be returned: SplitToSequence in 'cut'.*{reason}"):
        trtcore.compile(sequences("y", f"[cut] y = {node}", too_few=[2]), dims={"n": (2, 3, 6)})
