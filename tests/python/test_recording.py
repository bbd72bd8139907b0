"""A module of engines and PyTorch's operators replays as one CUDA graph, where one can stand for it."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trtcore
from placement_support import placing
from support import DEVICE, assert_close, compile_unchecked, ranged
from trtcore._base import _C
from trtcore._runtime import recordable
from trtcore._runtime.operators import execute
from trtcore._runtime.program import Program
from trtcore._spec.signature import parsed

ENOUGH = _C.CALLS_BEFORE_GRAPH + 3


@torch.library.custom_op("recording::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


counted.register_fake(torch.empty_like)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return self.total.add_(x.sum(0)) * 2


def stack():
    return nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(8, 8), nn.Tanh()))).eval().to(DEVICE)


def graphs(fast):
    return sum(len(program._recorder._graphs) for program in fast._contents.programs if program._recorder)


def rows(count=4):
    return torch.randn(count, 8, device=DEVICE)


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        (stack(), {"run_in_torch": "2"}, True),
        (stack(), {"run_in_torch": "2", "cuda_graphs": False}, False),
        (Counting(), {}, True),
        (lambda x: x.relu().double().sin(), {}, True),
        (lambda x: x.relu() + torch.rand_like(x), {}, False),
        (lambda x: F.dropout(x.relu()), {}, False),
        (lambda x: counted(x.relu()), {}, False),
        (lambda x: x.relu().nonzero(), {}, False),
        (lambda x: torch.fft.rfft(x.relu()), {}, False),
        (lambda x: x.relu_() + 1, {}, False),
    ],
)
def test_only_programs_that_just_launch_kernels_are_recorded(model, options, expected):
    graph = compile_unchecked(model, rows(), **options)._contents.programs[0].graph
    for node in graph.graph.find_nodes(op="call_function", target=execute):
        node.update_arg(1, parsed(node.args[1]).located("cuda:0", "tensorrt").text())
    assert recordable.can_record(graph) == expected


def without_engines(**options):
    model, x = nn.Linear(64, 64).half().to(DEVICE), torch.randn(64, 64, device=DEVICE).half()
    with placing("product"):
        fast = compile_unchecked(model, x, **options)
    assert not fast.report.engines
    return model, x, fast


@pytest.mark.parametrize(
    ("cuda_graphs", "driver", "expected"),
    [(True, "tensorrt", True), (False, "tensorrt", False), (True, "reference", False)],
)
def test_a_module_with_every_operator_placed_is_recorded_like_one_with_engines(cuda_graphs, driver, expected):
    (program,) = without_engines(cuda_graphs=cuda_graphs)[2]._contents.programs
    assert Program(program.graph, program.signature.located("cuda:0", driver), program.result).recordable == expected


@pytest.mark.gpu
@torch.no_grad()
def test_a_module_with_every_operator_placed_replays_one_graph():
    model, x, fast = without_engines()
    assert_close([fast(each) for each in (x, -x, x * 2)], [model(each) for each in (x, -x, x * 2)])
    assert graphs(fast) == 1


def test_the_engines_of_a_module_name_one_lane_of_their_own():
    def lanes(fast):
        return {text.partition("\nlane ")[2] for _, text in fast._contents.programs[0].engines()}

    first, second = (lanes(compile_unchecked(stack(), rows(), run_in_torch="aten.tanh")) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


@torch.no_grad()
def test_engines_can_be_bounded():
    model = stack()
    fast = compile_unchecked(model, rows(), engine_operators=4, fallback=False)
    assert [each.operators for each in fast.report.engines] == [4, 2]
    for x in (rows() for _ in range(ENOUGH)):
        assert_close(fast(x), model(x))
    with pytest.raises(trtcore.InputError, match="engine_operators must be"):
        compile_unchecked(model, rows(), engine_operators=0)


@pytest.mark.gpu
@pytest.mark.parametrize("in_torch", ["aten.tanh", "2"])
@torch.no_grad()
def test_recurring_shapes_replay_without_any_operator(in_torch, monkeypatch):
    model = stack()
    fast = compile_unchecked(model, ranged((1, 8), (4, 8), (9, 8)), run_in_torch=in_torch)
    inputs = [rows(count) for _ in range(ENOUGH) for count in (3, 9)]
    results = [fast(x) for x in inputs]
    assert graphs(fast) == 2
    with pytest.raises(trtcore.InputError):
        fast(rows(3).half())
    monkeypatch.setattr(fast._contents.programs[0].graph, "forward", None)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    inputs += [rows(6)[::2], rows(4)[1:], rows(3)._neg_view()]
    results += [fast(x) for x in inputs[len(results) :]]
    assert_close(results, [model(x) for x in inputs])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"run_in_torch": "aten.flip"}])
def test_calls_that_queue_up_keep_their_own_tensors_of_any_size_and_alignment(options):
    def model(*tensors):
        return [(x * 2).flip(0) for x in tensors]

    def tensors(offset):
        lengths = (0, 1, 7, 8, 9, 2048, 2049, 1_000_003)
        return [torch.randn(offset + length, device=DEVICE).half()[offset:] for length in lengths]

    fast = compile_unchecked(model, tensors(0), **options)
    inputs = [tensors(offset) for offset in range(17)]
    fast(*inputs[0])
    torch.cuda._sleep(1 << 28)
    results = [fast(*each) for each in inputs]
    assert_close(results, [model(*each) for each in inputs])


@pytest.mark.gpu
def test_each_call_changes_the_state_once():
    model = Counting().to(DEVICE)
    fast = compile_unchecked(model, rows()).warmup()
    for x in (rows() for _ in range(ENOUGH)):
        assert_close(fast(x), model(x))
    assert graphs(fast) == 1


@pytest.mark.gpu
def test_warmup_records_a_module_of_one_shape():
    assert graphs(compile_unchecked(stack(), rows(), run_in_torch="2").warmup()) == 1


@pytest.mark.gpu
def test_an_operator_that_waits_for_the_gpu_leaves_the_module_working():
    def model(x):
        return x.relu().index_put([x > 0], x.new_ones(()), accumulate=True).sin()

    fast = compile_unchecked(model, rows(), run_in_torch="aten.index_put")
    assert fast._contents.programs[0].recordable
    for x in (rows() for _ in range(ENOUGH)):
        assert_close(fast(x), model(x))
    assert graphs(fast) == 0


@pytest.mark.gpu
@torch.no_grad()
def test_the_callers_own_graph_after_the_modules():
    model, x, graph = stack(), rows(), torch.cuda.CUDAGraph()
    fast = compile_unchecked(model, x, run_in_torch="aten.tanh")
    for _ in range(ENOUGH):
        fast(x)
    with torch.cuda.graph(graph):
        result = fast(x)
    x.normal_()
    graph.replay()
    assert_close((fast(-x), result), (model(-x), model(x)))


@pytest.mark.gpu
def test_other_threads_draw_random_numbers_meanwhile():
    fast = compile_unchecked(stack(), ranged((1, 8), (4, 8), (9, 8)), run_in_torch="2")
    recording = threading.Thread(target=lambda: [fast(x) for x in map(rows, range(2, 6)) for _ in range(ENOUGH)])
    recording.start()
    while recording.is_alive():
        rows()
    assert graphs(fast) == 4
