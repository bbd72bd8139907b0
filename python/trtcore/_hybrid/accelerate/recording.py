"""Records the calls that run in PyTorch: their forms, sizes, values and work, in little memory."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._frontends.pytorch.isolation import with_attributes
from trtcore._hybrid.accelerate.calls import Sample, Shapes

_MOST_FORMS, _MOST_SHAPES, _MOST_VALUES = 5, 64, 6
# The values of these repeats of a call are kept too, since the steps of a loop differ in their magnitudes.
_KEPT_REPEATS = (2, 8, 32)
# The most bytes kept of a float tensor, by how many recorded calls its call is inside. Inner calls are many, and are
# needed only if the outer ones do not compile.
_MOST_BYTES = (1 << 28, 1 << 25, 1 << 22, 1 << 19)
_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.is_nonzero.default)
_PRODUCTS = ("mm", "bmm", "matmul", "linear", "addmm", "baddbmm")


class Meter(internals.TorchDispatchMode):
    """A mode that estimates the arithmetic of operators, and notices sizes and branches that depend on data."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.work = 0
        # How many operators such as nonzero or torchvision's nms have run.
        self.sizes_from_data = 0
        # How many values of tensors Python has read, as it does to branch on them.
        self.values_read = 0

    def __torch_dispatch__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(func, internals.OpOverload):
            self.sizes_from_data += _has_size_from_data(func, args)
            self.values_read += func in _READS
            first = result[0] if isinstance(result, tuple | list) and result else result
            if isinstance(first, torch.Tensor) and not first.is_nested and not func.is_view:
                self.work += first.numel() * _steps_per_element(func.overloadpacket.__name__, args)
        return result


def _has_size_from_data(operator: Any, args: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(getattr(each, "dtype", None) is torch.bool for each in args[1])
    is_foreign = operator.namespace not in ("aten", "prims", "profiler", "trtcore")
    return is_foreign or torch.Tag.dynamic_output_shape in operator.tags


def _steps_per_element(name: str, args: Any) -> int:
    if name in _PRODUCTS:
        return args[name in ("addmm", "baddbmm")].shape[-1]
    if name.startswith("conv") and len(args) > 1:
        return args[1].numel() // max(len(args[1]), 1)
    return 2 * args[1].shape[-2] if "scaled_dot_product" in name else 1


class _ThisThread(threading.local):
    """What the calling thread is doing, as far as recording goes."""

    # Whether every module is to run in PyTorch, unrecorded.
    bypassing = False
    # The innermost part whose call is being recorded, and how many such calls are under way.
    caller: Hashable = None
    depth = 0
    meter: Meter | None = None


thread = _ThisThread()


@contextlib.contextmanager
def bypassing(wanted: bool = True) -> Iterator[None]:
    """Makes every module run in PyTorch, unrecorded, in this thread, or with `wanted` false undoes that."""
    before, thread.bypassing = thread.bypassing, wanted
    try:
        yield
    finally:
        thread.bypassing = before


@contextlib.contextmanager
def metering() -> Iterator[Meter]:
    """Yields this thread's meter, which runs for the length of the outermost such block."""
    if thread.meter is not None:
        yield thread.meter
        return
    thread.meter = Meter()
    # Entering a mode in the usual way sets flags for the whole process, which threads would restore out of order.
    internals.push_dispatch_mode(thread.meter)
    try:
        yield thread.meter
    finally:
        internals.pop_dispatch_mode(None)
        thread.meter = None


@dataclasses.dataclass
class Seen:
    """The calls that had one form and one set of shapes."""

    samples: list[Sample]
    # How many came from inside each part, or from outside all of them, which is None.
    callers: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    # The arithmetic of one of them.
    work: int = 0
    # Whether one has returned, so that it is worth compiling for.
    has_returned: bool = False
    # Whether a size inside one depended on data, and whether its Python read a tensor's value.
    counts: bool = False
    reads: bool = False


class CallLog:
    """The calls of one module that ran in PyTorch since it was last compiled. Its size is bounded."""

    def __init__(self) -> None:
        self._forms: list[tuple[Sample, dict[Shapes, Seen]]] = []
        self._lock = threading.Lock()
        self.count = 0
        # Whether there were too many forms to keep, as when a number among the arguments counts up.
        self.is_crowded = False

    @property
    def seen(self) -> list[Seen]:
        with self._lock:
            return [each for _, by_shapes in self._forms for each in by_shapes.values() if each.has_returned]

    def add(self, call: Sample) -> tuple[Seen | None, bool]:
        """Notes a call before it runs. Returns its entry if there is room for one, and whether that entry is new."""
        with self._lock:
            self.count += 1
            first, by_shapes = next((each for each in self._forms if each[0].is_like(call)), (None, {}))
            if (seen := by_shapes.get(call.shapes)) is None:
                self.is_crowded |= first is None and len(self._forms) >= _MOST_FORMS
                if len(by_shapes) >= _MOST_SHAPES or (first is None and self.is_crowded):
                    return None, False
                seen = by_shapes[call.shapes] = Seen([])
            seen.callers[thread.caller] += 1
            if not seen.has_returned:
                seen.samples.clear()
            is_new, has_room = not seen.samples, sum(len(each.samples) for each in by_shapes.values()) < _MOST_VALUES
            if first is not None and is_new and not has_room:
                seen.samples.append(dataclasses.replace(call, tensors=first.tensors))
            elif is_new or (has_room and thread.depth == 0 and seen.callers.total() in _KEPT_REPEATS):
                seen.samples.append(dataclasses.replace(call, tensors=list(map(_kept, call.tensors))))
            if first is None:
                self._forms.append((seen.samples[0], by_shapes))
            return seen, is_new


def _kept(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy of a tensor, or of a corner of it if it is large. Integers stay whole, since they may index."""
    with internals.DisableTorchDispatch(), torch.inference_mode(False):
        corner = tensor.detach()
        while corner.is_floating_point() and corner.nbytes > _MOST_BYTES[min(thread.depth, len(_MOST_BYTES) - 1)]:
            axis = corner.shape.index(max(corner.shape))
            corner = corner.narrow(axis, 0, corner.shape[axis] // 2)
        return with_attributes(corner.clone(), tensor)
