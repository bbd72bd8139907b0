import copy
import io
import pickle

import pytest
import torch

import trtcore
from shipping import KINDS, Counting, assert_like_model, compiled
from support import DEVICE, assert_close, compile_unchecked, on_device, ranged


def exported(module, x, **options):
    buffer = io.BytesIO()
    torch.export.save(torch.export.export(module, (on_device(x),), **options), buffer)
    return torch.export.load(io.BytesIO(buffer.getvalue())).module()


@pytest.mark.parametrize("kind", ["whole", "split"])
@pytest.mark.parametrize("strict", [False, True])
def test_export(kind, strict):
    _, fast, inputs = compiled(kind)
    assert_like_model(exported(fast, inputs[0], strict=strict), kind)
    assert_like_model(fast, kind)


@pytest.mark.parametrize("kind", ["dynamic", "dynamic-split"])
def test_dynamic_export(kind):
    _, fast, inputs = compiled(kind)
    assert_like_model(exported(fast, inputs[1], dynamic_shapes={"x": {0: torch.export.Dim("batch", max=6)}}), kind)


def test_export_of_several_paths_holds_that_of_the_example():
    model, fast, inputs = compiled("branching")
    module = exported(fast, inputs[2], dynamic_shapes=({0: torch.export.Dim("batch", max=6)},))
    assert_close(module(on_device(inputs[2][:5])), model(inputs[2][:5]))
    with pytest.raises(RuntimeError, match=r"must have shape|another path"):
        module(on_device(inputs[1]))


def test_inside_torch_compile():
    for kind in ("dynamic-split", "branching"):
        _, fast, _ = compiled(kind)
        torch.compiler.reset()
        assert_like_model(torch.compile(torch.nn.Sequential(fast), backend="aot_eager"), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_pickle_and_deepcopy(kind):
    _, fast, _ = compiled(kind)
    for clone in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast), copy.copy(fast)):
        assert type(clone) is trtcore.CompiledModule
        assert (clone.report, clone.device) == (fast.report, DEVICE)
        assert_like_model(clone, kind)
    assert_like_model(fast, kind)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_torch_load_follows_map_location(device):
    model, fast, (x,) = compiled("split")
    for source in (fast, compile_unchecked(model, x, device="cpu", executor="reference")):
        buffer = io.BytesIO()
        torch.save(source, buffer)
        clone = torch.load(io.BytesIO(buffer.getvalue()), device, weights_only=False)
        assert clone.report.executor == ("reference" if device == "cpu" else "tensorrt")
        assert clone.device == clone(x.to(device))[0].device == torch.device(device)
        assert_close(clone(x.to(device)), model(x))


def test_a_copy_has_its_own_state():
    model, x = Counting().eval(), torch.randn(2, 4)
    fast = compile_unchecked(model, x)
    assert_close(fast(on_device(x)), model(x))
    want = model(x)
    for module in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), fast):
        assert_close(module(on_device(x)), want)


def test_sizes_not_captured_yet(tmp_path):
    def model(x):
        return x * len(range(x.shape[0]))

    fast = compile_unchecked(model, ranged((1,), (2,), (500,)))
    x = torch.randn(77)
    with pytest.warns(UserWarning, match="Call it with every size that you need"):
        trtcore.save(fast, tmp_path / "m")
    with pytest.raises(trtcore.InputError, match="was not captured for the shapes"):
        trtcore.load(tmp_path / "m")(on_device(x))
    engines = len(fast.report.engines)
    assert_close(copy.deepcopy(fast)(on_device(x)), model(x))
    assert len(fast.report.engines) == engines


def test_a_report_that_was_pickled_before_it_had_all_its_fields():
    report = trtcore.Report("reference", "TensorRT")
    del report.tuning
    assert pickle.loads(pickle.dumps(report)) == trtcore.Report("reference", "TensorRT")
