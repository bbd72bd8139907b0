"""Finds the types and scales to which a model's own quantisers have rounded a layer's weights and input.

Every library's quantisers are captured as arithmetic, which is right as it stands. This reads that arithmetic, so that
the layer can be given to TensorRT in the narrow type.
"""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from trtcore._base import _C
from trtcore._base.operators import aten_name, closure, named_arguments
from trtcore._frontends.pytorch.capture.export import Capture
from trtcore._frontends.pytorch.capture.quantized import IS_FLOAT8

# Operators whose results are elements of their first operand, or zeros.
_MOVES = {"alias", "clone", "detach", "expand", "permute", "slice", "squeeze", "t", "transpose", "unsqueeze", "view"}
_CHOICES = {"max_pool2d_with_indices", "relu", "select"}
_BYTES = {torch.int8: (-128, 127), torch.uint8: (0, 255)}
# Shorter blocks would take as much room for their scales as they save.
_SHORTEST_BLOCK = 8


class WeightGrid(NamedTuple):
    """The type of a weight's elements, and their scales, with a row for each channel and a column for each block."""

    stored: _C.Stored
    scales: Tensor


class InputGrid(NamedTuple):
    """The values of a rounded tensor: `step` times a float8 number, or times an integer from `low` to `high`."""

    is_float8: bool = False
    low: float = -math.inf
    high: float = math.inf
    step: float = 1

    @property
    def zero(self) -> int:
        """The number to subtract from the integers so that they fit int8."""
        return 0 if self.is_float8 else int(max(self.high - 127, min(self.low + 128, 0)))


class Grids:
    """Reads the quantisers of one capture."""

    def __init__(self, capture: Capture, state: set[str]) -> None:
        self._held = {node: value for node, (name, value) in capture.held.items() if name not in state}

    def of_weight(self, node: Node, weight: Tensor, axis: int) -> WeightGrid | None:
        """Returns the grid of a constant whose value is `weight`, with the output channels along `axis`."""
        if (found := self._scales(node)) is None:
            return None
        is_float8, scales = found
        rows, scales = (
            x.float().movedim(axis, 0).flatten(1) for x in (weight, scales.to(weight.device).expand(weight.shape))
        )
        scales = scales.abs().masked_fill(scales == 0, 1)
        changes = (scales[:, 1:] != scales[:, :-1]).any(0).nonzero()[:, 0] + 1
        block = math.gcd(rows.shape[1], *changes.tolist())
        steps = rows / scales
        elements = steps.clamp(-448, 448).to(torch.float8_e4m3fn).float() if is_float8 else steps.round()
        low, high = elements.aminmax()
        # The weight may have been rounded to a half type since.
        is_on_grid = torch.allclose(steps, elements, rtol=max(2 * torch.finfo(weight.dtype).eps, 1e-5), atol=0)
        fits = is_float8 or -128 <= low <= high < 128
        if not (is_on_grid and fits and block >= min(_SHORTEST_BLOCK, rows.shape[1])):
            return None
        stored = _C.Stored.FLOAT8 if is_float8 else _C.Stored.INT4 if -8 <= low <= high < 8 else _C.Stored.INT8
        return WeightGrid(stored, scales[:, ::block].contiguous())

    def of_input(self, node: Node) -> InputGrid | None:
        """Returns the grid of a computed tensor, if it has one of 8 bits that is the same in every call."""
        # With 0 in the range, a ReLU on the way cannot have left it.
        if (grid := self._grid(node)) is None or not (grid.low <= 0 <= grid.high and 0 < grid.step < math.inf):
            return None
        return grid if grid.is_float8 or grid.high - grid.low < 256 else None

    def _scales(self, node: Any) -> tuple[bool, Tensor] | None:
        """Returns whether a constant is made of float8 rather than integers, and each element's factor."""
        name = aten_name(node)
        if not name or not isinstance(source := node.args[0] if node.args else None, Node):
            return None
        before = _dtype(source) if name == "_to_copy" else None
        if IS_FLOAT8 in node.meta or name == "round" or before in (torch.float8_e4m3fn, *_BYTES):
            return IS_FLOAT8 in node.meta or before == torch.float8_e4m3fn, torch.ones((), device="cpu")
        if name not in {*_MOVES, "_to_copy", "add", "clamp", "div", "mul", "sub"}:
            return None
        found, other = self._scales(source), node.args[-1]
        if found is None and name == "mul":
            found, other = self._scales(other), source
        if found is None:
            return None
        is_float8, scales = found
        if name in ("mul", "div"):
            factor = torch.as_tensor(self._value(other)).float().cpu()
            return is_float8, scales * factor if name == "mul" else scales / factor
        if name in _MOVES and scales.dim():
            move: Any = torch.ops.aten.reshape.default if name == "view" else node.target
            return is_float8, move(scales.expand(source.meta["val"].shape), *node.args[1:], **node.kwargs)
        return found

    def _grid(self, node: Any) -> InputGrid | None:
        if getattr(node, "target", None) is operator.getitem:
            return self._grid(node.args[0]) if node.args[1] == 0 else None
        if not isinstance(node, Node):
            return None
        if IS_FLOAT8 in node.meta:
            return InputGrid(is_float8=True)
        grid = self._grid_after(node)
        if (limits := _BYTES.get(_dtype(node))) is None:
            return grid
        is_within = grid is not None and grid.step == 1 and limits[0] <= grid.low <= grid.high <= limits[1]
        return grid if is_within else InputGrid(False, *limits)

    def _grid_after(self, node: Node) -> InputGrid | None:
        name = aten_name(node)
        if name == "round":
            return InputGrid() if len(node.args) == 1 and not node.kwargs else None
        if name in _MOVES | _CHOICES or (name == "_to_copy" and _holds_steps(node)):
            return self._grid(node.args[0])
        if name not in ("add", "clamp", "div", "mul", "sub") or node.kwargs:
            return None
        numbers = [self._number(each) for each in list(named_arguments(node).values())[1:3]]
        if numbers[0] is None or (grid := self._grid(node.args[0])) is None:
            return None
        if name in ("mul", "div"):
            return grid._replace(step=grid.step * numbers[0] ** (1 if name == "mul" else -1)) if numbers[0] else None
        if name != "clamp" and numbers[0] == 0:
            return grid
        if grid.is_float8 or grid.step != 1 or numbers[1] is None or any(each % 1 for each in numbers if each):
            return None
        if name == "clamp":
            return InputGrid(False, *(min(max(each, numbers[0]), numbers[1]) for each in (grid.low, grid.high)))
        shift = numbers[0] * numbers[1] * (1 if name == "add" else -1)
        return InputGrid(False, grid.low + shift, grid.high + shift)

    def _number(self, argument: Any) -> float | None:
        """Returns the one number that an argument holds in every call, if it does."""
        if not isinstance(argument, Node):
            return float(argument) if isinstance(argument, int | float) else None
        example = argument.meta.get("val")
        if not isinstance(example, Tensor) or not all(isinstance(size, int) and size == 1 for size in example.shape):
            return None
        steps = closure([argument], lambda each: each.all_input_nodes)
        is_constant = all(each in self._held or (aten_name(each) and not each.is_impure()) for each in steps)
        return float(self._value(argument)) if is_constant and not example.is_complex() else None

    def _value(self, argument: Any) -> Any:
        """Computes a constant again, since folding keeps only the last of its steps."""
        if not isinstance(argument, Node):
            return argument
        known = dict(self._held)
        for node in sorted(closure([argument], lambda each: each.all_input_nodes) - known.keys()):
            args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
            target: Any = node.target
            known[node] = target(*args, **kwargs)
        return known[argument]


def _dtype(node: Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)


def _holds_steps(cast: Node) -> bool:
    """Says whether a cast leaves the values of a grid as they are. One to an integer type would drop a scale."""
    source = cast.all_input_nodes[0]
    return _dtype(cast).is_floating_point or not _dtype(source).is_floating_point or aten_name(source) == "clamp"
