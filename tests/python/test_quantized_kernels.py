"""The operator for a linear layer in 8 bits, which has kernels of its own on Hopper, and its placement."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trtcore
from placement_support import Block, placing
from support import DEVICE, on_device, relative_error

FLOAT8 = torch.float8_e4m3fn
ACTIVATIONS = {"": lambda x: x, "relu": F.relu, "gelu": F.gelu}
# One rounding of the result, and on other devices than Hopper one of each operand.
BOUNDS = {torch.float16: 2e-3, torch.bfloat16: 8e-3}
quantized_linear = torch.ops.trtcore.quantized_linear


def elements(stored, *shape):
    """Returns random values of the type, as float32. Each row reaches the largest."""
    largest = 448 if stored == FLOAT8 else 127
    values = (torch.randn(shape) * largest / 4).clamp(-largest, largest).to(stored).float()
    return values.index_fill(-1, torch.tensor(shape[-1] - 3), largest).to(DEVICE)


@pytest.mark.parametrize(("stored", "dtype"), [(torch.int8, torch.float16), (FLOAT8, torch.bfloat16)])
@pytest.mark.parametrize(
    ("rows", "terms", "columns", "activation"),
    [
        (1, 16, 8, ""),
        (333, 784, 200, "relu"),
        (4100, 144, 1528, "gelu"),
        (70, 3088, 72, "gelu"),
        # Several tiles of each wide kind for a block, and then the longest rows.
        *(
            pytest.param(*each, marks=pytest.mark.gpu)
            for each in [(8190, 2064, 760, ""), (8190, 2064, 1016, "gelu"), (9, 24576, 16, "")]
        ),
    ],
)
def test_rows_that_need_no_rounding_give_the_exact_product(stored, dtype, rows, terms, columns, activation):
    steps, smoothing = (2.0 ** torch.randint(-3, 1, size, device=DEVICE) for size in ((rows, 1), (terms,)))
    x, weight = elements(stored, rows, terms) * steps / smoothing, elements(stored, columns, terms)
    scale, bias = torch.rand(columns, device=DEVICE) / 1e4, torch.randn(columns, device=DEVICE)
    got = quantized_linear(x.to(dtype), weight.to(stored), scale, bias, smoothing, 0, activation)
    want = ACTIVATIONS[activation]((x * smoothing).double() @ weight.double().T * scale + bias)
    assert got.dtype == dtype and relative_error(got, want) < BOUNDS[dtype]
    assert (got - want).abs().max() < 4 * BOUNDS[dtype] * want.abs().max()


@pytest.mark.parametrize(
    ("stored", "want"), [(torch.int8, [2, 4, -2, 34, 127, -128]), (FLOAT8, [2.5, 3.5, -1.625, 32, 448, -448])]
)
def test_a_given_step_rounds_to_even_and_saturates(stored, want):
    x = F.pad(torch.tensor([[2.5, 3.5, -1.6, 34, 999, -999]]) / 4, (0, 10)).to(DEVICE, torch.float16)
    got = quantized_linear(x, torch.eye(16).to(stored), torch.ones(16), None, None, 0.25, "")
    assert (got[0, :6] * 4).tolist() == want


@pytest.mark.parametrize("stored", [torch.int8, FLOAT8])
def test_rows_do_not_affect_each_other(stored):
    x, weight = torch.randn(6, 1600, device=DEVICE), elements(stored, 64, 1600)
    x[0], x[1], x[2], x[3, 900], x[4, 5] = 0, x[1] * 1e3, x[2] / 1e2, torch.nan, torch.inf
    got = quantized_linear(x.half(), weight.to(stored), torch.full((64,), 1e-3), None, None, 0, "relu")
    assert not got[0].any() and got[3:5].isnan().all()
    assert all(relative_error(got[row], (x[row] @ weight.T / 1e3).relu()) < 0.05 for row in (1, 2, 5))


@pytest.mark.parametrize(("terms", "columns", "scales"), [(24, 8, 8), (16, 12, 12), (16, 8, 7)])
def test_the_operator_refuses_what_it_cannot_run(terms, columns, scales):
    x, weight = torch.ones(2, terms, device=DEVICE).half(), torch.ones(columns, terms, dtype=torch.int8)
    with pytest.raises(RuntimeError, match="does not take"):
        quantized_linear(x, weight, torch.ones(scales), None, None, 0, "")


@pytest.mark.usefixtures("untimed_inference", "quantized_whatever_it_costs")
class TestPlaced:
    @pytest.mark.parametrize(("quantize", "dtype"), [("int8", torch.bfloat16), ("fp8", torch.float16)])
    def test_layers_are_saved_scripted_and_updated(self, quantize, dtype, tmp_path):
        model, x = Block().to(dtype), torch.randn(4, 64, 64).to(dtype)
        with placing("quantized"):
            fast = trtcore.compile(model, x, quantize=quantize)
        assert [each.kernel for each in fast.report.placements] == ["trtcore"] * 4
        assert 1e-3 < relative_error(fast(on_device(x)), model(x)) < 0.03
        trtcore.save(fast, tmp_path / "m.trtcore")
        assert torch.equal(trtcore.load(tmp_path / "m.trtcore")(on_device(x)), fast(on_device(x)))
        torch.jit.save(torch.jit.script(fast), tmp_path / "m.ts")
        scripted = torch.jit.load(tmp_path / "m.ts", map_location=DEVICE)
        assert "quantized_linear" in str(scripted.inlined_graph)
        assert torch.equal(scripted(on_device(x)), fast(on_device(x)))
        for each in model.parameters():
            each.mul_(0.5)
        assert relative_error(fast.update_weights(model.state_dict())(on_device(x)), model(x)) < 0.03

    def test_outliers_are_smoothed_and_no_engine_is_needed(self):
        model = nn.Sequential(nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 64)).half()
        model[0].weight[:, 7] /= 300
        x = torch.randn(64, 256).half()
        x[:, 7] *= 300
        with placing("quantized"):
            fast = trtcore.compile(model, x, quantize="int8")
        assert len(fast.report.placements) == 2 and not fast.report.engines
        assert relative_error(fast(on_device(x)), model(x)) < 0.08
