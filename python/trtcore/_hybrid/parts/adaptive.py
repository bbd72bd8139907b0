"""Compiles a function for the calls that it really gets, and widens the range of sizes as they vary."""

import dataclasses
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from trtcore._base.errors import (
    AccuracyError,
    BuildError,
    InputError,
    UnsupportedError,
    ignoring_warnings,
    is_library_file,
    naming_errors,
    warn,
)
from trtcore._base.progress import Step, log
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.capture.selection import Tally
from trtcore._frontends.pytorch.entry import compile_whole, explain_whole
from trtcore._frontends.pytorch.state.snapshot import storage_of
from trtcore._frontends.pytorch.state.watch import trial_run
from trtcore._runtime.module import contents_of
from trtcore._spec.input import Input
from trtcore._spec.options import Location, Options
from trtcore._spec.report import Fallback, LayerTime, Report, joined_path
from trtcore._spec.structure import Structure, describe, match, rebuild

# After this many compiles of one function, calls that none of them covers run in PyTorch.
MOST_COMPILES = 8
# An axis that is known to vary gets at least this range, however short it is now.
_LEAST_ROOM = 8
# What `Adaptive.run` returns for a call that nothing compiled covers.
MISSED = object()

# An axis of a call: the index of a tensor, and the index of the axis in that tensor.
Axis = tuple[int, int]


@dataclasses.dataclass
class PartsContext:
    """The options, location and report that all parts of one model share. With `explaining`, nothing is built."""

    options: Options
    location: Location
    report: Report
    step: Step = log.info
    explaining: bool = False
    # Each compiled part, with its path, in the report's order.
    parts: list[tuple[Any, str]] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.tally = Tally(self.options)
        self.report.precision = self.options.precision_name
        self.report.quantize = self.options.quantize
        if self.options.calibration:
            warn(
                "calibration has no effect on a model that is compiled in parts; each uses the first call that it gets"
            )

    def times(self) -> list[LayerTime]:
        """Returns the layer times of all parts, with engine numbers and module paths as in the whole model."""
        times, first = [], 0
        for fast, path in self.parts:
            for each in fast.profile().times:
                modules = [joined_path(path, module) for module in each.modules or [""]]
                times.append(dataclasses.replace(each, engine=first + each.engine, modules=modules))
            first += len(fast.report.engines)
        return times

    def leave_in_python(self, name: str, path: str, reason: str | Exception) -> None:
        """Adds a fallback to the report, for code that stays in Python."""
        fallback = Fallback(name, _summary(reason), path, _source(reason))
        log.info("%s", fallback)
        if fallback not in self.report.fallbacks:
            self.report.fallbacks.append(fallback)


@dataclasses.dataclass
class Sample:
    """The arguments of one call, as a structure and its flat tensors.

    `open_axes` gives a label to each axis that is known to vary. Axes with the same label are equal in every call.
    """

    structure: Structure
    tensors: list[torch.Tensor]
    open_axes: Mapping[Axis, Hashable]

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Sample":
        leaves: list[tuple[str, Any]] = []
        structure = describe((list(args), dict(kwargs)), "arguments", leaves)
        return cls(structure, [leaf for _, leaf in leaves], {})

    def call(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Returns the call's positional and keyword arguments, with `leaves` in place of its tensors."""
        return rebuild(self.structure, iter(leaves))


@dataclasses.dataclass
class _Family:
    """A group of calls that differ only in their sizes, with the shapes seen so far."""

    structure: Structure
    kinds: list[tuple[torch.dtype, int]]
    shapes: list[list[torch.Size]] = dataclasses.field(default_factory=list)
    widened: list[str] = dataclasses.field(default_factory=list)

    def admits(self, sample: Sample) -> bool:
        try:
            match(self.structure, sample.call(sample.tensors), "arguments", [])
        except InputError:
            return False
        return self.kinds == [(each.dtype, each.dim()) for each in sample.tensors]

    def ranges(self, sample: Sample, smallest: int, roomy: bool) -> list[Input]:
        """Returns Inputs whose ranges hold every shape seen. Axes that have always been equal are taken to stay so."""
        specs = []
        for index, tensor in enumerate(sample.tensors):
            lows, highs, names = [], [], []
            for axis in range(tensor.dim()):
                sizes = [shapes[index][axis] for shapes in self.shapes]
                low, high, label = min(sizes), max(sizes), sample.open_axes.get((index, axis))
                if label is not None or (roomy and low < high):
                    low = min(low, smallest if label is not None or axis == 0 else max(low // 2, smallest))
                    high = max(2 * high, 0 if label is None else _LEAST_ROOM)
                lows.append(low)
                highs.append(high)
                names.append(f"{label} {sizes}" if low < high else None)
            specs.append(Input(min_shape=lows, max_shape=highs, example=tensor, names=names))
        return specs


@dataclasses.dataclass(frozen=True)
class _Behaviour:
    """The side effects, layouts and aliasing that a function's caller can observe, besides its results' values."""

    # The positions of the tensors that it changes in place.
    written: list[int]
    # For each result that is not contiguous, its axes from the outermost in memory.
    layouts: dict[int, list[int]]
    # For each result that is one of the call's own tensors, the position of that tensor.
    echoes: dict[int, int]
    # For each result that is the same tensor as an earlier result, the position of the earlier one.
    repeats: dict[int, int]

    def call(self, fast: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Calls `fast` and makes its results behave as the function's do. Returns MISSED if it cannot."""
        if not (self.written or self.layouts or self.echoes or self.repeats):
            return fast(*args, **kwargs)
        tensors = Sample.of(args, kwargs).tensors
        if _overlap(tensors, self.written):
            return MISSED
        leaves: list[tuple[str, Any]] = []
        structure = describe(fast(*args, **kwargs), "output", leaves)
        results = [leaf for _, leaf in leaves]
        for index, order in self.layouts.items():
            source = results[index]
            laid_out = torch.empty_permuted(source.shape, order, dtype=source.dtype, device=source.device)
            results[index] = laid_out.copy_(source)
        for index, first in self.repeats.items():
            results[index] = results[first]
        for index, position in self.echoes.items():
            results[index] = tensors[position]
        return rebuild(structure, iter(results))


class Adaptive:
    """A function that is compiled again, for wider ranges, as calls of new sizes arrive.

    `function` must have no side effects except on its arguments' tensors. `held` has the storages of its own
    tensors.
    """

    def __init__(
        self, context: PartsContext, function: Callable[..., Any], held: Set[int], path: str, options: Options
    ) -> None:
        self._context = context
        self._function = function
        self._held = held
        self._path = path
        self._options = dataclasses.replace(
            options, executor=context.location.executor, device=context.location.device, calibration=None
        )
        self._families: list[_Family] = []
        self._compiled: list[tuple[Any, _Behaviour]] = []
        self.compiles = 0

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs the call with a compiled module that accepts it, or returns MISSED if there is none."""
        for fast, behaviour in self._compiled:
            try:
                return behaviour.call(fast, args, kwargs)
            except InputError:
                # An error about the values is passed on, since PyTorch would refuse them too.
                if contents_of(fast).takes(args, kwargs):
                    raise
        return MISSED

    def warm_up(self) -> None:
        for fast, _ in self._compiled:
            fast.warmup()

    def extend(self, samples: Sequence[Sample], smallest: int = 1) -> None:
        """Compiles for calls that `run` has missed. Raises UnsupportedError if the function must stay in Python."""
        roomy, grouped = self.compiles > 0, dict[int, tuple[_Family, list[Sample]]]()
        for sample in samples:
            family = next((each for each in self._families if each.admits(sample)), None)
            if family is None:
                family = _Family(sample.structure, [(each.dtype, each.dim()) for each in sample.tensors])
                self._families.append(family)
            if (shapes := [each.shape for each in sample.tensors]) not in family.shapes:
                family.shapes.append(shapes)
                grouped.setdefault(id(family), (family, []))[1].append(sample)
        if not grouped:
            self.compiles += 1  # The same call missed again, so count it towards giving up.
        with torch.inference_mode(False), torch.no_grad(), naming_errors("compiling"):
            for family, members in grouped.values():
                behaviour = self._behaviour_on(members[0])
                specs = family.ranges(members[0], smallest, roomy)
                if not self._compile_range(family, members[0], specs, behaviour):
                    for member in members:
                        self._compile(member, member.tensors, behaviour)

    def _compile_range(self, family: _Family, sample: Sample, specs: list[Input], behaviour: _Behaviour) -> bool:
        if all(each.min_shape == each.max_shape for each in specs) or repr(specs) in family.widened:
            return False
        family.widened.append(repr(specs))
        try:
            self._compile(sample, specs, behaviour)
        except (UnsupportedError, BuildError, torch.OutOfMemoryError) as error:
            log.info("'%s' does not compile for a range of sizes: %s", self._path, error)
            return False
        return True

    def _compile(self, sample: Sample, specs: Sequence[Any], behaviour: _Behaviour) -> None:
        if self.compiles >= MOST_COMPILES:
            return
        self.compiles += 1
        context = self._context
        model_call = ModelCall.of(self._function, *sample.call(specs), private=True)
        arguments = self._options, lambda text: context.step(f"{self._path or 'model'}: {text}"), context.tally
        try:
            # These ranges are guesses, and a size that does not work runs in PyTorch.
            with ignoring_warnings("trtcore: the model does not work for every size"):
                fast = None if context.explaining else compile_whole(model_call, *arguments, updatable=False)
                report = explain_whole(model_call, *arguments) if fast is None else fast.report
        except AccuracyError as error:
            warn(f"'{self._path or 'a graph'}' stays in PyTorch, since {error}")
            raise UnsupportedError(str(error)) from error
        except InputError as error:
            raise UnsupportedError(str(error)) from error
        if model_call.flat.state:
            raise UnsupportedError("a call changes its attributes, buffers or globals")
        if not report.engines:
            raise UnsupportedError(f"nothing in it converts{''.join(f': {each}' for each in report.fallbacks[:1])}")
        if fast is not None:
            self._compiled.append((fast, behaviour))
            context.parts.append((fast, self._path))
        context.report.include(report, self._path)

    def _behaviour_on(self, sample: Sample) -> _Behaviour:
        """Runs the function on copies, to find what a compiled one would do differently."""
        device = self._context.location.device
        tensors = [each.detach().clone() for each in sample.tensors]
        args, kwargs = sample.call(tensors)
        leaves: list[tuple[str, Any]] = []
        with trial_run():
            describe(self._function(*args, **kwargs), "output", leaves)
        results = {index: leaf for index, (_, leaf) in enumerate(leaves) if isinstance(leaf, torch.Tensor)}
        if any(each.device != device or each.layout != torch.strided for each in results.values()):
            raise UnsupportedError(f"it returns a tensor that is not a dense one on {device}")
        echoes = {index: at for index, each in results.items() for at, given in enumerate(tensors) if each is given}
        results = {index: each for index, each in results.items() if index not in echoes}
        borrowed = {*map(storage_of, tensors), *self._held}
        if any(each.numel() and storage_of(each) in borrowed for each in results.values()):
            raise UnsupportedError(
                "it returns a weight, or a view of one or of an argument, which an engine would copy"
            )
        distinct = {id(each): each for each in results.values() if each.numel()}
        if len({*map(storage_of, distinct.values())}) < len(distinct):
            raise UnsupportedError("it returns views of one tensor, of which an engine would give separate copies")
        first = {id(each): index for index, each in reversed(results.items())}
        return _Behaviour(
            [index for index, each in enumerate(tensors) if each._version],
            {index: list(each.dim_order()) for index, each in results.items() if not each.is_contiguous()},
            echoes,
            {index: first[id(each)] for index, each in results.items() if first[id(each)] != index},
        )


def _overlap(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> bool:
    storages = [storage_of(each) for each in tensors]
    return any(storages.count(storages[index]) > 1 for index in written if index < len(storages))


def _summary(reason: str | Exception) -> str:
    if isinstance(getattr(reason, "__cause__", None), GuardOnDataDependentSymNode):
        return "torch.export cannot capture Python that branches on a data-dependent value or size"
    return str(reason).splitlines()[0]


def _source(reason: str | Exception) -> str:
    """Returns the line of the user's code at which a capture failed."""
    cause = getattr(reason, "__cause__", None)
    frames = traceback.extract_tb(cause.__traceback__) if cause is not None else traceback.StackSummary()
    lines = [f"{frame.filename}:{frame.lineno}" for frame in frames if not is_library_file(frame.filename)]
    return lines[-1] if lines else ""
