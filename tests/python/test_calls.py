"""A compiled module is called like the original, and a wrong call says what to do."""

import collections
import dataclasses
import gc
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn, randn

import trtcore
from support import DEVICE, agree, assert_close, compile_unchecked, on_device, ranged
from trtcore._base import _C
from trtcore._runtime.drivers.reference import ReferenceDriver

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Box:
    content: torch.Tensor
    label: str = "box"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def forward(self, x, extra, scale=2.0, *, negate=False):
        y = self.layer(x) * scale + extra["shift"][0]
        return {"y": -y if negate else y, "pair": Pair(y.min(), [y.max(), None]), "count": 3}


def arguments(batch=2):
    return on_device((randn(batch, 4), {"shift": [randn(3)]}))


@pytest.fixture(scope="module", params=[(), "aten.mul"], ids=["whole", "split"])
def pair(request):
    model = Model().eval().to(DEVICE)
    return model, compile_unchecked(model, arguments(), run_in_torch=request.param)


def assert_same_result(got, want):
    assert (got.pop("count"), got["pair"].high.pop()) == (want.pop("count"), want["pair"].high.pop())
    assert_close(got, want)


def test_arguments_go_by_position_or_keyword_and_results_keep_their_structure(pair):
    model, fast = pair
    x, extra = arguments()
    for args, kwargs in [((x, extra), {}), ((), {"extra": extra, "x": x}), ((x, extra, 2.0), {"negate": False})]:
        assert_same_result(fast(*args, **kwargs), model(*args, **kwargs))


WRONG_CALLS = {
    "missing": (lambda f, x, e: f(x), ["'extra' is missing", "x, extra"]),
    "too many": (lambda f, x, e: f(x, e, 2.0, 1), ["at most 3", "got 4"]),
    "unknown keyword": (lambda f, x, e: f(x, e, mask=x), ["'mask'", "x, extra"]),
    "twice": (lambda f, x, e: f(x, e, x=x), ["'x'", "both"]),
    "baked in": (lambda f, x, e: f(x, e, negate=True), ["'negate'", "False", "True", "compile again"]),
    "tensor for a number": (lambda f, x, e: f(x, e, x), ["'scale'", "2.0", "a tensor"]),
    "not a tensor": (lambda f, x, e: f(x.tolist(), e), ["'x'", "tensor", "list", "torch.as_tensor"]),
    "other keys": (lambda f, x, e: f(x, {"other": 1}), ["'extra'", "['shift']", "['other']"]),
    "other length": (lambda f, x, e: f(x, {"shift": []}), ["extra['shift']", "of 1", "of 0"]),
    "dtype": (lambda f, x, e: f(x.double(), e), ["'x'", "float32", "float64", "cast_inputs"]),
    "nested dtype": (lambda f, x, e: f(x, {"shift": [x[0, :3].half()]}), ["extra['shift'][0]", "float16"]),
    "rank": (lambda f, x, e: f(x[0], e), ["'x'", "[2, 4]", "[4]", "2 axes"]),
    "size": (lambda f, x, e: f(x[:1], e), ["'x'", "[2, 4]", "[1, 4]", "trtcore.Input"]),
    "sparse": (lambda f, x, e: f(x.to_sparse(), e), ["'x'", "sparse", "to_dense"]),
    "meta": (lambda f, x, e: f(x.to("meta"), e), ["meta"]),
}


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_a_wrong_call_is_explained_and_the_module_works_afterwards(pair, name):
    (model, fast), (call, fragments) = pair, WRONG_CALLS[name]
    x, extra = arguments()
    with pytest.raises(trtcore.InputError) as error:
        call(fast, x, extra)
    assert [each for each in fragments if each not in str(error.value)] == []
    assert isinstance(error.value, ValueError) and "[trtcore." not in str(error.value)
    assert_same_result(fast(x, extra), model(x, extra))


LAYOUTS = {
    "transposed": lambda x: x.t().contiguous().t(),
    "strided": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "misaligned": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view_as(x),
    "expanded": lambda x: x[:1].expand_as(x),
    "negated lazily": torch._neg_view,
    "requires grad": lambda x: nn.Parameter(x),
}


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_inputs_of_any_layout(cuda_graphs):
    fast = compile_unchecked(torch.exp, randn(3, 5), cuda_graphs=cuda_graphs)
    for change in LAYOUTS.values():
        x = change(randn(3, 5, device=DEVICE))
        assert_close(fast(x), x.exp())


def test_results_belong_to_the_caller(pair):
    _, fast = pair
    x, extra = arguments()
    first = fast(x, extra)["y"]
    kept = first.clone()
    with torch.inference_mode():
        fast(*arguments())["y"].zero_()
    assert torch.equal(first, kept) and not first.requires_grad and first.device == fast.device == DEVICE


@pytest.mark.parametrize("split", [(), "aten.mul"])
def test_cast_inputs(split):
    fast = compile_unchecked(lambda x: (x + 1) * 2, randn(3).half(), cast_inputs=True, run_in_torch=split)
    assert_close(fast(torch.arange(3, device=DEVICE)), torch.tensor([2, 4, 6]).half())


def test_dataclasses_and_plain_objects_go_in_and_out():
    fast = trtcore.compile(lambda box: Box(box.content * 2, box.label + "!"), (Box(randn(3)),))
    result = fast(Box(torch.ones(3, device=DEVICE)))
    assert (type(result), result.label, result.content.tolist()) == (Box, "box!", [2, 2, 2])


def test_star_arguments_and_keywords_in_any_order():
    def model(*parts, **more):
        return sum(parts) * more["a"] - more["b"]

    x, a, b = on_device([randn(2), randn(2), randn(2)])
    fast = compile_unchecked(model, (x, x), {"a": a, "b": b})
    for _ in range(2):
        assert_close(fast(x, a, b=b, a=a), model(x, a, b=b, a=a))
        assert_close(fast(x, a, a=a, b=b), model(x, a, b=b, a=a))


def test_names_with_odd_characters_stay_text():
    key = "a b\n'\"\\é"
    agree(lambda batch: {key: batch[key] * 2}, {key: randn(2)})


def test_results_that_are_inputs_constants_or_empty():
    constant = randn(2)
    fast = agree(lambda x, unused: (x, constant, x[:0], x + 1), randn(3), randn(0, 2))
    x, unused = on_device([randn(3), randn(0, 2)])
    results = fast(x, unused)
    results[1].zero_()
    assert results[0].data_ptr() != x.data_ptr()
    assert_close(fast(x, unused)[1], constant)


@pytest.mark.parametrize("spec", [randn(2, 4), ranged((1, 4), (2, 4), (8, 4))], ids=["static", "dynamic"])
def test_any_thread_and_stream_may_call(spec):
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 4)).to(DEVICE)
    fast, barrier = compile_unchecked(model, spec), threading.Barrier(4)
    batches = [2] * 4 if isinstance(spec, torch.Tensor) else [1, 2, 5, 8]

    def work(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE.type == "cuda" else None):
            barrier.wait()
            results = [fast(x) for x in inputs]
            return [each.cpu() for each in results]

    jobs = [[randn(batch, 4).to(DEVICE) for _ in range(20)] for batch in batches]
    expected = [[model(x).cpu() for x in job] for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, jobs)), expected)


def test_an_engine_is_freed_with_its_module():
    loaded = weakref.WeakSet()

    def tracking(*arguments):
        loaded.add(driver := ReferenceDriver(*arguments))
        return driver

    _C.register_driver("reference", tracking)
    try:
        twins = [compile_unchecked(torch.sin, randn(3), executor="reference").warmup() for _ in range(2)]
        assert len(loaded) == 1
        del twins
        gc.collect()
        assert [len(loaded) for _ in range(1000)][-1] == 0  # Python runs the release between two bytecodes
    finally:
        _C.register_driver("reference", ReferenceDriver)


def test_a_script_is_silent_and_exits_cleanly_with_modules_alive():
    script = (
        "import torch, trtcore\n"
        "executor = 'tensorrt' if torch.cuda.is_available() else 'reference'\n"
        "inputs = torch.ones(2, 3), trtcore.Input(min_shape=(1, 3), opt_shape=(2, 3), max_shape=(4, 3))\n"
        "kept = [trtcore.compile(torch.nn.Linear(3, 3), each, executor=executor) for each in inputs]"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.gpu
@pytest.mark.parametrize("split", [(), "aten.mul"])
def test_inputs_on_another_device_are_moved_with_one_warning(split):
    fast, x = compile_unchecked(lambda x: (x + 1) * 2, randn(3), run_in_torch=split), randn(3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(trtcore.InputError):
            fast(x.double())
        assert not caught
        results = [fast(x) for _ in range(3)]
    assert [("'x' is on cpu" in str(each.message), each.filename) for each in caught] == [(True, __file__)]
    assert results[2].is_cuda
    assert_close(results[2], (x + 1) * 2)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [True, False])
@pytest.mark.parametrize("spec", [randn(4, 9), ranged((1, 9), (4, 9), (8, 9))], ids=["static", "dynamic"])
def test_a_call_is_ordered_on_the_callers_stream_and_does_not_block(spec, cuda_graphs):
    fast, x = compile_unchecked(torch.exp, spec, cuda_graphs=cuda_graphs), torch.zeros(4, 9, device=DEVICE)
    for stream in (torch.cuda.Stream(), torch.cuda.default_stream()):
        with torch.cuda.stream(stream):
            # A dynamic engine records its graph, which blocks once, at the eighth call of a shape.
            for _ in range(10):
                fast(x.add_(0.1))
                torch.cuda.synchronize()
            torch.cuda._sleep(1_000_000_000)
            result = fast(x.add_(1))
            assert not stream.query()
            assert_close(result, x.exp())


@pytest.mark.gpu
@pytest.mark.parametrize("split", [(), "aten.relu"])
@pytest.mark.parametrize("spec", [randn(4, 9), ranged((1, 9), (4, 9), (8, 9))], ids=["static", "dynamic"])
def test_a_call_can_be_recorded_in_the_callers_own_cuda_graph(spec, split):
    model = nn.Sequential(nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 9)).to(DEVICE)
    fast, x, graph = (
        compile_unchecked(model, spec, run_in_torch=split),
        randn(4, 9, device=DEVICE),
        torch.cuda.CUDAGraph(),
    )
    fast(x)
    with torch.cuda.graph(graph):
        result = fast(fast(x))
    for _ in range(2):
        other = randn(4, 9, device=DEVICE)
        assert_close(fast(other), model(other))
        x.normal_()
        graph.replay()
        assert_close(result, model(model(x)))


@pytest.mark.gpu
def test_gpu_memory_returns_when_a_module_is_freed():
    gc.collect()
    before = torch.cuda.memory_allocated()
    fast = compile_unchecked(torch.exp, randn(1 << 20)).warmup()
    assert torch.cuda.memory_allocated() > before
    del fast
    gc.collect()
    assert [torch.cuda.memory_allocated() for _ in range(100)][-1] <= before


@pytest.mark.gpu
def test_running_out_of_memory_keeps_its_class():
    fast = compile_unchecked(lambda x: x[:, None] * x, ranged((1,), (4,), (40_000,)))
    x = randn(40_000, device=DEVICE)
    torch.cuda.set_per_process_memory_fraction(0.02)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            fast(x)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_close(fast(x[:3]), x[:3, None] * x[:3])


@pytest.mark.parametrize("kind", ["closure", "mapping", "array", "module"])
def test_a_function_among_the_arguments_may_not_read_other_values(kind):
    gain, gains, array, leaky = 2.0, {"gain": 2.0}, np.array([2.0]), torch.nn.LeakyReLU(2.0)
    functions = {"closure": lambda x: x * gain, "mapping": lambda x: x * gains["gain"], "module": leaky}
    function = functions.get(kind, lambda x: x * float(array[0]))
    x = -torch.ones(2, device=DEVICE)
    fast = trtcore.compile(lambda x, apply: apply(x), (x, function))
    gain = gains["gain"] = array[0] = leaky.negative_slope = float("2")
    assert fast(x, function).tolist() == [-2, -2]
    gain = gains["gain"] = array[0] = leaky.negative_slope = 3.0
    with pytest.raises(trtcore.InputError, match="have changed since compiling"):
        fast(x, function)
