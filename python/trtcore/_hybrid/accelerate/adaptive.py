"""Compiles a function for the calls that it really gets, and widens the range of sizes as they vary."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import torch

from trtcore._base.errors import AccuracyError, BuildError, InputError, UnsupportedError, ignoring_warnings, warn
from trtcore._base.progress import log
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.entry import compile_part, explain_whole
from trtcore._hybrid.accelerate.calls import Sample, Shapes, ranges, varies_in_sides
from trtcore._hybrid.accelerate.context import PartsContext
from trtcore._hybrid.accelerate.engine import Behaviour, Engine
from trtcore._spec.input import Input
from trtcore._spec.options import Location, Options
from trtcore._spec.report import Report

# A function that compiles during its calls stops after this many compiles, and none has more engines than this.
MOST_COMPILES = 8
# Images of up to this many sizes get an engine for each, which is much faster than one for a range.
_MOST_EXACT_IMAGES = 2
# A function that takes no range gets an engine for each of up to this many shapes at a time.
_MOST_EXACT = 4
# A float beyond this is taken for a mask or for uninitialised memory, as in a library's call to warm up.
_LARGEST_ORDINARY = 1e15
CHANGES_ITSELF = "a call changes its attributes, buffers or globals"

_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class Callee:
    """A function to compile, which has no side effects except on its arguments' tensors and its caches.

    `held` has the storages of its own tensors.
    """

    function: Callable[..., Any]
    held: Set[int]
    location: Location


@dataclasses.dataclass(eq=False)
class Built:
    """The outcome of one compile. `engine` is None when explaining, and `serial` gives the order of all compiles."""

    engine: Engine | None
    report: Report
    serial: int = dataclasses.field(default_factory=_serials.__next__)


@dataclasses.dataclass
class _Family:
    """A group of calls that differ only in their sizes, with one sample for each of the shapes seen so far."""

    first: Sample
    samples: dict[Shapes, Sample] = dataclasses.field(default_factory=dict)
    # The ranges that have been tried, and the latest that compiled.
    tried: list[str] = dataclasses.field(default_factory=list)
    widest: Built | None = None


class Adaptive:
    """The engines of one function, to which more are added as calls of new forms and sizes arrive."""

    def __init__(self, context: PartsContext, path: str, options: Options, built: Sequence[Built] = ()) -> None:
        self._context = context
        self._path = path
        self._options = options
        self._families: list[_Family] = []
        self.built = list(built)
        self.compiles = 0

    @property
    def engines(self) -> tuple[Engine, ...]:
        return tuple(each.engine for each in self.built if each.engine is not None)

    @property
    def samples(self) -> list[Sample]:
        """One call for each form and shape that has been compiled for."""
        return [sample for family in self._families for sample in family.samples.values()]

    def find(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Engine, Any, Any] | None:
        """Returns the engine that takes a call, with its program and the call's flat tensors."""
        return next(((each, *found) for each in self.engines if (found := each.taking(args, kwargs))), None)

    def takes(self, sample: Sample) -> bool:
        blanks = [x.new_empty(()).expand(shape) for x, shape in zip(sample.tensors, sample.shapes, strict=True)]
        # Blanks overlap themselves and are not contiguous, which matters to few engines.
        return any(self.find(*sample.call(tensors)) for tensors in (blanks, *[sample.tensors] * sample.is_whole))

    def extend(self, callee: Callee, samples: Sequence[Sample], smallest: int = 1) -> None:
        """Compiles for calls that no engine takes. Raises UnsupportedError if the function must stay in Python."""
        groups: dict[int, tuple[_Family, list[Sample]]] = {}
        known = [(self._family_of(each), each) for each in samples]
        for family, sample in [(family, each) for family, each in known if each.shapes not in family.samples]:
            groups.setdefault(id(family), (family, []))[1].append(sample)
        is_first = self.compiles == 0
        self.compiles += not groups  # The same call missed again, so count it towards giving up.
        for family, members in groups.values():
            # A keyword at its default makes another family, which the engine of the last may take.
            if members := _best_first([each for each in members if not self.takes(each)]):
                family.samples |= {each.shapes: each for each in reversed(members)}
                self._extend_family(callee, family, members, smallest, is_first)

    def _family_of(self, sample: Sample) -> _Family:
        for family in self._families:
            if family.first.is_like(sample):
                return family
        self._families.append(_Family(sample))
        return self._families[-1]

    def _extend_family(
        self, callee: Callee, family: _Family, members: list[Sample], smallest: int, is_first: bool
    ) -> None:
        example, seen, in_place = members[0], list(family.samples), self._context.in_place
        behaviour = Behaviour.of(callee.function, example, callee.held, callee.location.device)
        # The first calls of a copy are the ends of the range that the user stated, and later ones are only hints.
        guessing = in_place or not is_first
        is_image = in_place and varies_in_sides(example, seen)
        if not is_image or len(seen) > _MOST_EXACT_IMAGES or example.open_axes:
            # Room around large images costs much memory, so they get it only once they have left a range.
            roomy = guessing and (not is_image or family.widest is not None)
            specs = ranges(example, seen, smallest, roomy, stepped=guessing)
            if self._compile_range(callee, family, members, specs, behaviour):
                return
        distinct = dict.fromkeys(each.shapes for each in members)
        if in_place and len(distinct) > _MOST_EXACT:
            raise UnsupportedError("its sizes vary, and it does not compile for a range of them")
        for shapes in distinct:
            alike = [each for each in members if each.shapes == shapes]
            self._compile(callee, alike, alike[0].filled(), behaviour)

    def _compile_range(
        self, callee: Callee, family: _Family, members: list[Sample], specs: list[Input], behaviour: Behaviour
    ) -> bool:
        if all(each.min_shape == each.max_shape for each in specs) or repr(specs) in family.tried:
            return False
        family.tried.append(repr(specs))
        try:
            built = self._compile(callee, members, specs, behaviour)
        except (UnsupportedError, BuildError, torch.OutOfMemoryError) as error:
            log.info("'%s' does not compile for a range of sizes: %s", self._path, error)
            return False
        if built is not None:
            # Each engine has a copy of the weights, so the narrower range goes.
            self.built = [each for each in self.built if each is not family.widest]
            family.widest = built
        return True

    def _compile(
        self, callee: Callee, members: Sequence[Sample], specs: Sequence[Any], behaviour: Behaviour
    ) -> Built | None:
        context, (example, *others) = self._context, members
        if context.in_place and len(self.built) >= MOST_COMPILES:
            raise UnsupportedError(f"it has {MOST_COMPILES} engines already")
        if not context.in_place and self.compiles >= MOST_COMPILES:
            return None
        self.compiles += 1
        location = callee.location
        options = dataclasses.replace(
            self._options, executor=location.executor, device=location.device, calibration=None
        )
        arguments = options, lambda text: context.step(f"{self._path or 'model'}: {text}"), context.tally
        calls = [each.call(each.tensors) for each in others if each.is_whole and _is_ordinary(each)]
        before = _allocated(location.device)
        try:
            model_call = ModelCall.of(callee.function, *example.call(specs), private=True)
            # These ranges are guesses, and a size that does not work runs in PyTorch.
            with ignoring_warnings("trtcore: the model does not work for every size"):
                fast = None if context.explaining else compile_part(model_call, *arguments, calls, context.in_place)
                report = explain_whole(model_call, *arguments) if fast is None else fast.report
        except AccuracyError as error:
            warn(f"'{self._path or 'the model'}' stays in PyTorch, since {error}")
            raise UnsupportedError(str(error)) from error
        except InputError as error:
            raise UnsupportedError(str(error)) from error
        if model_call.flat.state:
            raise UnsupportedError(CHANGES_ITSELF)
        if not report.engines:
            raise UnsupportedError(f"nothing in it converts{''.join(f': {each}' for each in report.fallbacks[:1])}")
        engine = None
        if fast is not None:
            # A module orders its tensors by the function's parameters, and a sample as the caller wrote them.
            marks = [each.detach() for each in example.tensors]
            form = dataclasses.replace(model_call.flat.form, contiguous=())
            order = list(map(id, form.flatten(*example.call(marks))))
            engine = Engine(fast, behaviour.renumbered([order.index(id(each)) for each in marks]), example)
            del model_call
            engine.working_bytes = max(_allocated(location.device) - before, 0)
        self.built.append(Built(engine, report))
        return self.built[-1]


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _is_ordinary(sample: Sample) -> bool:
    floats = (each for each in sample.tensors if each.is_floating_point())
    return all(bool(each.abs().max().float() < _LARGEST_ORDINARY) for each in floats if each.numel())


def _best_first(samples: Sequence[Sample]) -> list[Sample]:
    """Orders calls by how good an example each makes. Among equals, the order is kept."""
    return sorted(samples, key=lambda each: (not each.is_whole, not _is_ordinary(each)))
