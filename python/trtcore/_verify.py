"""Compares a compiled module with the original model."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map_only

from trtcore._capture.export import Capture
from trtcore._capture.model import Subject
from trtcore._capture.nodes import is_random
from trtcore._capture.space import Point
from trtcore._errors import AccuracyError
from trtcore._module import CompiledModule
from trtcore._runtime.program import preserving
from trtcore._structure import describe

# For the coarsest float type in a graph: the relative L2 error that always passes, and one rounding.
# float32 allows for TF32, which rounds as float16 does.
_PRECISIONS = {torch.bfloat16: (8e-2, 2**-8), torch.float16: (2e-2, 2**-11), torch.float32: (5e-3, 2**-11)}
_NOISY_RUNS = 16
# How many times larger than the effect of rounding noise an error may be.
_MARGIN = 2


def verify(
    fast: CompiledModule, subject: Subject, capture: Capture, point: Point, state: Sequence[torch.Tensor]
) -> None:
    """Raises AccuracyError if the two disagree by more than rounding explains. Neither is left changed."""
    changed = [capture.held[node][1] for node in capture.mutated if node in capture.held]
    gpus = list({each.index for each in (subject.device, fast.device) if each.type == "cuda"})
    with torch.no_grad(), torch.random.fork_rng(gpus), preserving([*changed, *state]):
        with preserving(changed):
            tensors = subject.space.examples(point, subject.device)
            expected = _outcomes(capture, tensors, subject.flat.call_eagerly(tensors))
        tensors = subject.space.examples(point, fast.device)
        args, kwargs = subject.flat.form.unflatten(tensors)
        actual = _outcomes(capture, tensors, fast(*args, **kwargs))

        shapes = [tuple(tensor.shape) for tensor in tensors]
        if list(actual) != list(expected):
            raise AccuracyError(
                f"for shapes {shapes} the model returns {list(expected)}, but its capture {list(actual)}"
            )
        tolerance, rounding = _PRECISIONS[_coarsest_dtype(capture)]
        nodes = _outcome_nodes(capture)
        unspecified = _unspecified_nodes(capture)
        for (name, want), node in zip(expected.items(), nodes, strict=False):
            got = actual[name]
            if got.dtype != want.dtype:
                raise AccuracyError(f"{name} is {want.dtype} in the model, but {got.dtype} in the compiled module")
            error = 0.0 if node in unspecified else _error(got, want)
            if error <= (tolerance if want.is_floating_point() or want.is_complex() else 0):
                continue
            # Noise is measured from the capture's own result, so that a fault in the capture does not excuse itself.
            quiet = next(_noisy_values(capture, node, subject, point, rounding=0))
            noisy = _noisy_values(capture, node, subject, point, rounding)
            if not any(error <= _MARGIN * _error(each, quiet) for each in noisy):
                raise AccuracyError(
                    f"for input shapes {shapes}, {name} differs from the model's: "
                    f"{_describe(got, want, error, tolerance)}. Keep the modules at fault out of the engine with "
                    "run_in_torch, or pass verify=False to accept it."
                )


def _outcomes(capture: Capture, tensors: Sequence[torch.Tensor], returned: Any) -> dict[str, torch.Tensor]:
    """The inputs that the call changed, then the tensors that it returned."""
    leaves = [
        (f"the new value of '{binding.name}'", tensor)
        for node, binding, tensor in zip(capture.inputs, capture.bindings, tensors, strict=True)
        if node in capture.mutated
    ]
    describe(returned, "output", leaves)
    return {name: leaf.to("cpu", copy=True) for name, leaf in leaves}


def _outcome_nodes(capture: Capture) -> list[Node]:
    results = capture.outputs
    new_values = dict(zip(capture.mutated, results, strict=False))
    returned = [each for each in results[len(capture.mutated) :] if isinstance(each, Node)]
    tensors = [node for node in returned if isinstance(node.meta.get("val"), torch.Tensor)]
    return [new_values[node] for node in capture.inputs if node in new_values] + tensors


def _coarsest_dtype(capture: Capture) -> torch.dtype:
    values = tree_leaves([node.meta.get("val") for node in capture.module.graph.nodes])
    dtypes = {value.dtype for value in values if isinstance(value, torch.Tensor)} | {torch.float32}
    return next(dtype for dtype in _PRECISIONS if dtype in dtypes)


def _unspecified_nodes(capture: Capture) -> set[Node]:
    """Those whose values depend on random numbers, or on how a top-k or an unstable sort of integers breaks ties."""
    nodes: set[Node] = set()
    for node in capture.module.graph.nodes:
        if is_random(node) or _is_tie_order(node) or any(each in nodes for each in node.all_input_nodes):
            nodes.add(node)
    return nodes


def _is_tie_order(node: Any) -> bool:
    source = node.args[0] if node.args else None
    ranks = getattr(source, "target", None) in (torch.ops.aten.topk.default, torch.ops.aten.sort.default)
    return ranks and node.args[1:] == (1,) and not source.meta["val"][0].is_floating_point()  # type: ignore[union-attr]


def _error(got: torch.Tensor, want: torch.Tensor) -> float:
    """The relative L2 error of floats, or the share of other elements that differ."""
    if got.shape != want.shape:
        return math.inf
    if not (want.is_floating_point() or want.is_complex()):
        return float((got != want).sum()) / max(want.numel(), 1)
    got, want = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (got, want))
    # Masks hold the lowest finite number, which would drown every other element.
    ordinary = want.isfinite() & (want.abs() < torch.finfo(want.dtype).max / 2)
    if not ordinary.all():
        if not torch.allclose(got[~ordinary].double(), want[~ordinary].double(), rtol=1e-2, equal_nan=True):
            return math.inf
        got, want = got[ordinary], want[ordinary]
    gap, size = (float(torch.linalg.vector_norm(x, dtype=torch.float64)) for x in (got.double() - want, want))
    return 0.0 if gap == 0 else gap / size if size > 0 and math.isfinite(gap) else math.inf


def _describe(got: torch.Tensor, want: torch.Tensor, error: float, tolerance: float) -> str:
    if got.shape != want.shape:
        return f"its shape is {tuple(got.shape)} instead of {tuple(want.shape)}"
    if not (want.is_floating_point() or want.is_complex()):
        return f"{int((got != want).sum())} of {want.numel()} elements differ"
    if not torch.equal(got.isfinite(), want.isfinite()):
        found, wanted = (int((~x.isfinite()).sum()) for x in (got, want))
        return f"it has {found} NaN or infinite elements, and the model's has {wanted}"
    return f"the relative L2 error is {error:.3g}, where {tolerance:g} is allowed"


class _Noisy(torch.fx.Interpreter):
    """Runs the captured graph with every float tensor disturbed as if by a few roundings."""

    def __init__(self, module: torch.fx.GraphModule, rounding: float) -> None:
        super().__init__(module, garbage_collect_values=True)
        self._rounding = rounding

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        moves_only = getattr(node.target, "is_view", False) or node.op == "output"
        return result if moves_only else tree_map_only(torch.Tensor, self._disturb, result)

    def _disturb(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point() or tensor.numel() == 0:
            return tensor
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        # Zeros move too, so that ties among them break either way.
        noise = (wide.abs() + torch.finfo(tensor.dtype).tiny) * torch.randn_like(wide) * 2 * self._rounding
        return torch.where(wide.abs() < torch.finfo(tensor.dtype).max / 2, (wide + noise).to(tensor.dtype), tensor)


def _noisy_values(
    capture: Capture, node: Node, subject: Subject, point: Point, rounding: float
) -> Iterator[torch.Tensor]:
    """What rounding alone can do to a result: near-ties flip, and cancellation amplifies."""
    graph = capture.module.graph
    position = capture.outputs.index(node)
    given = dict(zip(capture.inputs, subject.space.examples(point, subject.device), strict=True))
    arguments = [given[each] if each in given else capture.held[each][1] for each in graph.find_nodes(op="placeholder")]
    for seed in range(_NOISY_RUNS):
        torch.manual_seed(seed)
        yield _Noisy(capture.module, rounding).run(*arguments, enable_io_processing=False)[position].cpu()
