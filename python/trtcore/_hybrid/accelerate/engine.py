"""`Engine`: a compiled module that stands in for some of a function's calls, and behaves as the function does."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any

import torch

from trtcore._base.errors import InputError, UnsupportedError, restored, restoring
from trtcore._base.operators import is_random
from trtcore._frontends.pytorch.state.reachable import storage_of
from trtcore._frontends.pytorch.state.watch import trial_run
from trtcore._hybrid.accelerate.calls import Sample
from trtcore._runtime.module import CompiledModule, contents_of, make_room
from trtcore._runtime.program import Program
from trtcore._spec.assignments import Assignments, observe
from trtcore._spec.structure import describe, rebuild

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_REMEMBERED = 4096
# A call that an engine takes: the program for it, and its flat tensors.
Taken = tuple[Program, Sequence[torch.Tensor]]


@dataclasses.dataclass(frozen=True)
class Behaviour:
    """The side effects, layouts and aliasing that a function's caller can observe, besides its results' values.

    Inputs and results are given by their positions among the call's flat tensors. It is part of a file format.
    """

    # The inputs that it changes in place.
    written: list[int]
    # Each result that is not contiguous, with its axes from the outermost in memory.
    layouts: list[tuple[int, list[int]]]
    # Each result that is one of the inputs, with that input.
    echoes: list[tuple[int, int]]
    # Each result that is the same tensor as an earlier result, with the earlier one.
    repeats: list[tuple[int, int]]

    @classmethod
    def of(cls, function: Callable[..., Any], sample: Sample, held: Set[int], device: torch.device) -> "Behaviour":
        """Runs the function on copies. Raises UnsupportedError if it does something that no engine can do alike.

        `held` has the storages of the function's own tensors.
        """
        with trial_run():
            args, kwargs = call = sample.call(tensors := sample.filled())
            returned = observe(lambda: function(*args, **kwargs), {"": sample.structure}, {"": call})
        if type(returned) is Assignments:
            raise UnsupportedError("it changes the objects that it is given")
        results = dict(enumerate(tensors_in(returned)))
        if any(each.device != device or each.layout != torch.strided for each in results.values()):
            raise UnsupportedError(f"it returns a tensor that is not a dense one on {device}")
        echoes = {index: at for index, each in results.items() for at, given in enumerate(tensors) if each is given}
        results = {index: each for index, each in results.items() if index not in echoes}
        borrowed = {*map(storage_of, tensors), *held}
        if any(each.numel() and storage_of(each) in borrowed for each in results.values()):
            raise UnsupportedError(
                "it returns a weight, or a view of one or of an argument, which an engine would copy"
            )
        distinct = {id(each): each for each in results.values() if each.numel()}
        if len({*map(storage_of, distinct.values())}) < len(distinct):
            raise UnsupportedError("it returns views of one tensor, of which an engine would give separate copies")
        first = {id(each): index for index, each in reversed(results.items())}
        return cls(
            [index for index, each in enumerate(tensors) if each._version],
            [(index, list(each.dim_order())) for index, each in results.items() if not each.is_contiguous()],
            list(echoes.items()),
            [(index, first[id(each)]) for index, each in results.items() if first[id(each)] != index],
        )

    def renumbered(self, positions: Sequence[int]) -> "Behaviour":
        """Returns the behaviour for another order of the inputs, in which each has its entry of `positions`."""
        echoes = [(index, positions[at]) for index, at in self.echoes]
        return dataclasses.replace(self, written=[positions[at] for at in self.written], echoes=echoes)

    def imitated(self, results: Sequence[Any], inputs: Sequence[torch.Tensor]) -> list[Any]:
        """Returns an engine's flat results with the function's layouts and aliases."""
        results = list(results)
        places = [at for at, each in enumerate(results) if isinstance(each, torch.Tensor)]
        for index, order in self.layouts:
            source = results[places[index]]
            laid_out = torch.empty_permuted(source.shape, order, dtype=source.dtype, device=source.device)
            results[places[index]] = laid_out.copy_(source)
        for index, first in self.repeats:
            results[places[index]] = results[places[first]]
        for index, position in self.echoes:
            results[places[index]] = inputs[position]
        return results


def tensors_in(value: Any) -> list[torch.Tensor]:
    leaves: list[tuple[str, Any]] = []
    describe(value, "output", leaves)
    return [leaf for _, leaf in leaves]


class Engine:
    """A compiled module for some of a function's calls. It never compiles or raises for a call that it does not take.

    `example` is the call that it was compiled for, unless it was loaded.
    """

    def __init__(self, module: CompiledModule, behaviour: Behaviour, example: Sample | None = None) -> None:
        self.module = module
        self.behaviour = behaviour
        self.example = example
        self.device = module.device
        # The GPU memory that it holds besides its plans: buffers and scratch.
        self.working_bytes = 0
        self._contents = contents = contents_of(module)
        self._imitates = bool(behaviour.layouts or behaviour.echoes or behaviour.repeats)
        nodes = (node for program in contents.programs for node in program.graph.graph.nodes)
        self.draws = any(map(is_random, nodes))
        # Whether a run has no effect, so that its results can be thrown away.
        self.is_pure = not behaviour.written and not self.draws
        self._programs: dict[Hashable, Program | None] = {}

    def with_room(self) -> "Engine":
        """Returns an engine whose ranges hold the sizes from data that calls have reached, or else this one."""
        for program in self._contents.programs:
            if program.outgrown and self._contents.rebuilder is not None:
                make_room(self.module, program, None)
            program.outgrown.clear()
        if contents_of(self.module) is self._contents:
            return self
        wider = Engine(self.module, self.behaviour, self.example)
        wider.working_bytes = self.working_bytes
        return wider

    def taking(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Taken | None:
        """Returns the program for a call and the call's flat tensors, or None if the engine does not take it."""
        try:
            tensors = self._contents.form.flatten(args, kwargs)
            key = tuple([(x.shape, x.dtype, x.device, x.layout, type(x)) for x in tensors])
        except (RuntimeError, ValueError):  # it has another form, or a nested tensor, which has no shape
            return None
        try:
            program = self._programs[key]
        except KeyError:
            if len(self._programs) >= _MOST_REMEMBERED:
                self._programs.clear()
            program = self._programs[key] = self._program_for(tensors)
        if program is None or (self.behaviour.written and _overlap(tensors, self.behaviour.written)):
            return None
        return program, tensors

    def _program_for(self, tensors: Sequence[torch.Tensor]) -> Program | None:
        classes = {*_PLAIN, *map(type, self.example.tensors if self.example else ())}
        if any(x.device != self.device or x.layout != torch.strided or type(x) not in classes for x in tensors):
            return None
        try:
            with restoring():
                return self._contents.program_for(tensors)
        except InputError:
            return None

    def run(self, program: Program, tensors: Sequence[torch.Tensor]) -> Any:
        """Makes a call that `taking` has accepted. It raises InputError only for values that PyTorch refuses too."""
        try:
            results = program.run(tensors)
        except RuntimeError as error:
            if (original := restored(error)) is error:
                raise
            raise original from None
        return rebuild(program.result, iter(self.behaviour.imitated(results, tensors) if self._imitates else results))


def _overlap(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> bool:
    storages = [storage_of(each) for each in tensors]
    return any(storages.count(storages[index]) > 1 for index in written)
