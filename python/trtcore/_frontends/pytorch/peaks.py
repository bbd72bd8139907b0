"""Runs captured graphs in PyTorch, to measure how large their values become."""

import collections
import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from trtcore._base import torch_internals as internals
from trtcore._base.errors import Error, failed_on_examples
from trtcore._compiler.precision.treatments import SMOOTHED, features_key, peak_of
from trtcore._frontends.pytorch.capture.export import Capture
from trtcore._frontends.pytorch.running import GraphRunner
from trtcore._frontends.pytorch.state.watch import trial_run
from trtcore._frontends.pytorch.sums import folded_norm, is_convolution, largest_sum, sum_key
from trtcore._spec.options import Options

aten = torch.ops.aten

_PRODUCTS = (aten.convolution.default, aten.linear.default, aten.matmul.default, aten.addmm.default, aten.bmm.default)
# The position of a product's input among its arguments.
_ROWS = {aten.linear.default: 0, aten.matmul.default: 0, aten.mm.default: 0, aten.addmm.default: 1}


def needs_calibration(captures: Iterable[Capture], options: Options) -> bool:
    return options.lowers or any(_half_convolutions(each, options) for each in captures)


def calibrate(calls: Iterable[tuple[GraphRunner, Sequence[torch.Tensor]]], options: Options) -> None:
    """Runs the calls, and updates the `peaks` of each graph's capture with the magnitudes that they reach."""
    for graph, tensors in calls:
        if not needs_calibration([graph.capture], options):
            continue
        try:
            with trial_run(), _QuickHalves(), contextlib.suppress(_SeenEnough):
                graph.run(tensors, _Watcher(graph.capture, options))
        except (Error, torch.OutOfMemoryError):
            raise
        except (IndexError, RuntimeError) as error:
            raise failed_on_examples(error, tensors) from error


def _half_convolutions(capture: Capture, options: Options) -> list[Node]:
    """Returns the convolutions that may compute in float16."""
    dtypes = (torch.float16, torch.float32) if options.precision == torch.float16 else (torch.float16,)
    return [node for node in capture.module.graph.nodes if is_convolution(node) and node.meta["val"].dtype in dtypes]


class _QuickHalves(TorchFunctionMode):
    """A mode that multiplies float16 as float32 on the CPU, where PyTorch's own kernels can be 20 times slower."""

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and args[0].dtype == torch.float16 and args[0].is_cpu:
            return func(*internals.tree_map_only(torch.Tensor, torch.Tensor.float, args), **(kwargs or {})).half()
        return func(*args, **(kwargs or {}))


class _SeenEnough(Exception):
    """Raised to stop a run when the rest of the graph has nothing to measure."""


class _Watcher:
    """Records the peaks of one run of a graph. It holds a value only until the sums that need it are measured."""

    def __init__(self, capture: Capture, options: Options) -> None:
        self._capture = capture
        self._sees_all = options.lowers
        products = (
            each for each in capture.module.graph.nodes if each.target in _ROWS and options.quantize in SMOOTHED
        )
        self._smoothed = {each.args[_ROWS[each.target]] for each in products}
        # Each convolution with its batch norm, keyed by the node after which it can be measured.
        self._waiting: dict[Node, tuple[Node, Node | None]] = {}
        self._readers = collections.Counter[Node]()
        self._values: dict[Node, Any] = {}
        for convolution in _half_convolutions(capture, options):
            norm = folded_norm(convolution)
            self._waiting[norm or convolution] = convolution, norm
            self._readers.update(_operands(convolution, norm))

    def __call__(self, node: Node, result: Any) -> Any:
        if self._sees_all and node not in self._capture.held:
            self._note(node.name, [peak_of(x) for x in (result if isinstance(result, tuple | list) else [result])])
        if node in self._smoothed and result.is_floating_point() and result.numel():
            magnitudes = result.abs().nan_to_num_(0, 0).reshape(-1, result.shape[-1])
            self._note(features_key(node.name), magnitudes.amax(0).tolist())
        if node in self._readers:
            self._values[node] = result
        if node in self._waiting:
            self._measure(*self._waiting.pop(node))
        if not self._waiting and not self._sees_all:
            raise _SeenEnough
        return result

    def _measure(self, convolution: Node, norm: Node | None) -> None:
        self._note(sum_key(convolution), [largest_sum(convolution, norm, self._values)])
        for operand in _operands(convolution, norm):
            self._readers[operand] -= 1
            if not self._readers[operand]:
                del self._values[operand]

    def _note(self, name: str, seen: list[float]) -> None:
        peaks = self._capture.peaks
        peaks[name] = list(map(max, seen, peaks.get(name, seen)))


def _operands(convolution: Node, norm: Node | None) -> set[Node]:
    return {*convolution.all_input_nodes, *(norm.all_input_nodes if norm else ())}
