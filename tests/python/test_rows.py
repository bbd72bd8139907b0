"""Calls may be joined along the first axis only if each row's results come from that row alone."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn

import trtcore
from onnx_support import model_of
from support import assert_close, ranged

ROWS = ranged((1, 4, 6), (3, 4, 6), (6, 4, 6))
WEIGHT, TABLE = randn(6, 6), randn(8, 4, 6)


def reason(model, inputs=ROWS, kwargs=None):
    return trtcore.explain(model.eval() if isinstance(model, nn.Module) else model, inputs, kwargs).not_batchable


def count(x):
    return torch.arange(x.shape[0])


INDEPENDENT = {
    "pointwise work and products": lambda x: (
        F.gelu(x @ WEIGHT),
        x @ x.mT,
        F.linear(x, WEIGHT),
        WEIGHT @ x[:, 0, :, None],
    ),
    "work along other axes": lambda x: (x.softmax(1), x.flip(2), x.cumsum(1), x.sort(2)[1], x.mean((1, 2)), x[:, 1:]),
    "the batch on another axis": lambda x: x.permute(1, 2, 0).softmax(0).reshape(24, -1).t(),
    "the batch within an axis": lambda x: x.transpose(0, 1).reshape(-1, 3).softmax(1).view(4, -1, 6).transpose(0, 1),
    "a token for each row": lambda x: torch.cat([TABLE[:1].expand(x.shape[0], -1, -1), x, x.new_ones(x.shape)], 1),
    "lookups in each row": lambda x: (
        x[count(x), x[:, :, 0].argmax(1)],
        TABLE[x[:, 0].argmax(1)],
        x.gather(2, x.argmax(2, keepdim=True)),
        x[:, [2, 0]],
    ),
    "images": lambda x: F.interpolate(
        F.instance_norm(F.max_pool2d(F.conv2d(F.pad(x[:, None], (1, 1)), TABLE[:, None, :2, :2]), 2)), scale_factor=2
    ),
    "a fallback": lambda x: torch.lgamma(x.abs() + 1),
    "a check of every value": lambda x: F.one_hot(x.argmax(2), 6),
    "an encoder": nn.TransformerEncoderLayer(6, 2, 8, batch_first=True),
    "a recurrence": lambda x, layer=nn.LSTM(6, 3, batch_first=True): layer(x)[1][0][0],  # noqa: B008
}
MIXING = {
    "softmax": lambda x: x.softmax(0),
    "mean": lambda x: x - x.mean(0),
    "a rare condition on all rows": lambda x: torch.where(x.max() > 1e6, -x, x),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "scan": lambda x: x.transpose(0, 2).cumsum(-1).transpose(0, 2),
    "the size as a number": lambda x: x * x.shape[0],
    "the size as a float": lambda x: x * x.shape[0] ** 0.5,
    "the size as a filling": lambda x: x + torch.full(x.shape, x.shape[0]),
    "a branch on the size": lambda x: x + 1 if x.shape[0] == 5 else x,
    "the number of the row": lambda x: x + count(x)[:, None, None],
    "a slice of a table": lambda x: x + TABLE[: x.shape[0]],
    "a lookup by the number of the row": lambda x: x + TABLE[count(x)],
    "a gather from a table": lambda x: TABLE.gather(2, x.argmax(2, keepdim=True)),
    "a scatter to the first row": lambda x: x.scatter(2, torch.zeros(1, 4, 1, dtype=torch.int64), 7.0),
    "a lookup of another row": lambda x: x[x[:, 0, 0].long() * 0],
    "the first row": lambda x: x - x[:1],
    "a product over the rows": lambda x: x[:, 0] @ (x[:, 0].t() @ x[:, 1]),
    "attention over the rows": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).transpose(0, 1),
    "a reshape in the place of a transpose": lambda x: x.reshape(4, -1, 6).transpose(0, 1),
    "a transpose that is not undone": lambda x: x.transpose(0, 1).reshape(-1, 4, 6),
    "rows in two orders": lambda x: (x.flatten(0, 1) + x.transpose(0, 1).flatten(0, 1)).view(x.shape),
    "repeated rows": lambda x: x.repeat(2, 1, 1).view(-1, 48),
    "the statistics of the batch": nn.BatchNorm1d(4, track_running_stats=False),
    "the batch as a sequence": nn.TransformerEncoderLayer(6, 2, 8),
    "a recurrence over the rows": lambda x, layer=nn.GRU(6, 3): layer(x)[0],  # noqa: B008
    "pooling over the rows": lambda x: F.avg_pool1d(x.transpose(0, 2), 3, 1, 1).transpose(0, 2),
    "random numbers": lambda x: x + randn(6),
    "an assertion on the whole batch": lambda x: (torch._assert_async((x > 0).any()), x * 2)[1],
    "a result that is no batch": lambda x: (x * 2, x.sum()),
    "a result with the rows second": lambda x: x.transpose(0, 1) * 2,
    "more rows than it got": lambda x: x.flatten(0, 1) * 2,
}


@pytest.mark.parametrize("name", INDEPENDENT)
@torch.no_grad()
def test_independent_rows(name):
    model, x = INDEPENDENT[name], randn(5, 4, 6)
    assert reason(model) is None
    alone = [torch.utils._pytree.tree_leaves(model(each)) for each in x.split([1, 4])]
    assert_close(torch.utils._pytree.tree_leaves(model(x)), [torch.cat(each) for each in zip(*alone, strict=True)])


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_mix(name):
    assert reason(MIXING[name]) is not None


def test_the_reason_names_the_operator_and_its_module():
    assert reason(nn.Sequential(nn.ReLU(), nn.Softmax(0))).startswith("aten._softmax in '1'")


def test_state_and_inputs_without_a_common_batch():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            return x + self.calls.add_(1)

    assert reason(Counter()) == "it has state"
    for inputs in ([ROWS, ROWS], [ROWS, randn(6)], [randn(3, 4), randn(3, 4)]):
        assert "do not share a first axis" in reason(lambda a, b: (a * 2, b * 2), inputs)
    assert reason(torch.add, [ROWS, ROWS]) is None


def test_a_text_encoder_with_a_mask():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **sizes))
    ids = ranged((1, 2), (2, 5), (4, 9), example=torch.ones(1, 1, dtype=torch.int64))
    assert reason(model, [ids, ids]) is None


def onnx_reason(body, result="[n, ?, ?]"):
    constants = {"zero": [0], "one": [1], "two": [2], "rest": [-1], "big": [99], "weight": WEIGHT.numpy()}
    model = model_of(f"(float[n, 4, 6] x) => (float{result} y) {{ {body} }}", table=TABLE.numpy(), **constants)
    return trtcore.explain(model, dims={"n": (1, 3, 6)}).not_batchable


BATCH = "shape = Shape(x)  n = Gather(shape, zero)"


@pytest.mark.parametrize(
    "body",
    [
        "a = MatMul(x, weight)  b = Softmax<axis = 1>(a)  c = ReduceMean(b, two)  y = Sub(b, c)",
        "a = Transpose<perm = [1, 0, 2]>(x)  b = CumSum(a, zero)  y = Transpose<perm = [1, 0, 2]>(b)",
        f"{BATCH}  to = Concat<axis = 0>(n, two, rest)  y = Reshape(x, to)",
        f"{BATCH}  to = Concat<axis = 0>(n, one, one)  first = Slice(table, zero, one, zero)  "
        "token = Expand(first, to)  y = Concat<axis = 1>(token, x)",
    ],
)
def test_independent_rows_in_onnx(body):
    assert onnx_reason(body) is None


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 0>(x)",
        "mean = ReduceMean(x, zero)  y = Sub(x, mean)",
        "most = ReduceMax(x)  y = Sub(x, most)",
        "end = Neg(big)  y = Slice(x, rest, end, zero, rest)",
        "a = Transpose<perm = [2, 1, 0]>(x)  b = Softmax(a)  y = Transpose<perm = [2, 1, 0]>(b)",
        f"{BATCH}  size = Cast<to = 1>(n)  y = Mul(x, size)",
        f"{BATCH}  part = Slice(table, zero, n, zero)  y = Add(x, part)",
        f"{BATCH}  to = Concat<axis = 0>(two, n, rest)  a = Reshape(x, to)  y = Transpose<perm = [1, 0, 2]>(a)",
        "to = Concat<axis = 0>(rest, two, two)  y = Reshape(x, to)",
        "y = Concat<axis = 0>(x, x)",
    ],
)
def test_rows_that_mix_in_onnx(body):
    assert onnx_reason(body, "[?, ?, ?]") is not None
