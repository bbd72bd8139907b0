"""Defines `TorchRebuilder`, which lets a compiled module take new weights, and sizes that were not captured."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._base.progress import log
from trtcore._compiler.compilation import Compilation
from trtcore._compiler.settings import Settings
from trtcore._engines.packed_weights import views_in
from trtcore._engines.plan import Plan
from trtcore._engines.refit import Update
from trtcore._frontends.pytorch.capture.coverage import Variant, cover_rest, variant_at
from trtcore._frontends.pytorch.capture.export import Capture, CaptureError
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.capture.selection import Selection
from trtcore._frontends.pytorch.capture.stateful import capture_with_state, require_no_history
from trtcore._frontends.pytorch.data_sizes import ceiling, note_size
from trtcore._frontends.pytorch.isolation import private_copy
from trtcore._frontends.pytorch.recipe import Recipe
from trtcore._frontends.pytorch.source import TorchSource
from trtcore._frontends.pytorch.state.loans import Agreement, require_own
from trtcore._frontends.pytorch.weights import Copier, Weights
from trtcore._runtime.contents import Contents
from trtcore._runtime.module import contents_of
from trtcore._runtime.program import Program
from trtcore._spec.space import Point

_CPU = torch.device("cpu")
State = Mapping[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class TorchRebuilder:
    """Rebuilds a compiled module from its recipe, for new weights or for sizes that were not captured.

    It keeps a copy of the weights on the host, which later changes to the model do not reach.
    """

    recipe: Recipe
    settings: Settings
    # The weights under the model's keys. They share memory with the tensors that the recipe's captures hold.
    weights: Weights
    # The module's own tensors that calls change, by their names in the captures.
    live_state: State
    # A copy of the model, only while sizes remain that have not been captured. A subclass may keep another kind than
    # a `ModelCall`, if it overrides the three methods that use it.
    model: Any
    agreement: Agreement = dataclasses.field(default_factory=Agreement)

    @classmethod
    def of(
        cls, model: ModelCall, recipe: Recipe, settings: Settings, state: State, built: Contents
    ) -> "TorchRebuilder":
        specs = [copy.copy(spec) for spec in recipe.space.specs]
        for spec in specs:
            spec.example = None if spec.example is None else spec.example.detach().to(_CPU, copy=True)
        space, weights = dataclasses.replace(recipe.space, specs=specs), Weights.of(model.flat.model)
        # State need not be a buffer of the model's.
        weights = dataclasses.replace(weights, tensors={**_by_key(state), **weights.tensors})
        own = private_copy(dataclasses.replace(model, space=space), parameters=True) if recipe.is_unfinished else None
        agreement = Agreement(recipe.loans if own else (), model.flat.target)
        return cls(dataclasses.replace(recipe, space=space), settings, weights, state, own, agreement)._on_host(built)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchRebuilder":
        return dataclasses.replace(self, live_state=copy.deepcopy(self.live_state, memo))

    @property
    def captures_late(self) -> bool:
        return self.model is not None

    @property
    def state(self) -> State:
        return _by_key(self.live_state)

    def with_sizes(self, contents: Contents, tensors: Sequence[torch.Tensor]) -> Contents:
        """Returns the contents with one more program, captured and built for the sizes of these tensors."""
        recipe = self.recipe
        try:
            late = self._capture_at(recipe.space.point_of(tensors))
        except CaptureError as error:
            shapes = [list(each.shape) for each in tensors]
            raise InputError(f"the model does not work for the shapes {shapes}: {error}") from error
        variant = variant_at(recipe.space, late)
        call = [each.detach().to(spec.dtype) for each, spec in zip(tensors, recipe.space.specs, strict=True)]
        alone = dataclasses.replace(recipe, variants=[variant], points=[], samples=[call])
        # Other threads may be advancing the module's own state.
        state = {name: value.clone() for name, value in self.live_state.items()}
        added = contents_of(Compilation(self._late_source(alone, state), self.settings, log.info).verified()[0])
        # Share the rebuilder's weights, so that new weights reach this capture too.
        late.held = {node: (name, self.weights.tensors.get(_key(name), x)) for node, (name, x) in late.held.items()}
        if isinstance(self.model, ModelCall):
            contents.form.tighten(self.model.flat.form.contiguous, self.model.flat.form.absent)
        report = copy.deepcopy(contents.report)
        report.include(added.report)
        rebuilder = dataclasses.replace(self, recipe=dataclasses.replace(recipe, variants=[*recipe.variants, variant]))
        programs = (*contents.programs, *self._on_live_state(added, state))
        return dataclasses.replace(contents, programs=programs, report=report, rebuilder=rebuilder)

    def with_all_sizes(self, contents: Contents) -> Contents:
        """Returns the contents with programs for the rest of the range, unless that takes too many."""
        latest: Any = contents

        def add(point: Point) -> Variant:
            nonlocal latest
            latest = latest.rebuilder.with_sizes(latest, self.recipe.space.examples(point, _CPU))
            return latest.rebuilder.recipe.variants[-1]

        if not cover_rest(self.recipe.space, self.recipe.variants, add):
            return latest
        rebuilder = dataclasses.replace(latest.rebuilder, model=None, agreement=Agreement())
        return dataclasses.replace(latest, rebuilder=rebuilder)

    def with_weights(self, contents: Contents, weights: Mapping[str, torch.Tensor], refit: bool) -> Contents:
        """Returns the contents with their engines rebuilt, or with `refit` refitted, for new weights."""
        require_own(self.agreement.loans)
        new = self.where_captured()
        read = [value for each in new.recipe.captures for node, (_, value) in each.held.items() if node.users]
        read += [new.weights.tensors[key] for key in self.state]
        new.weights.assign(weights, None if self.model else read)
        model = self.model and self._model_with(weights)
        update = Update([Plan.unpack(plan) for plan, _ in contents.engines()], refit)
        settings = dataclasses.replace(
            self.settings, builder=self.settings.builder.updating(update), pinned=frozenset()
        )
        source = TorchSource.starting(new.recipe, None, settings)
        fast, settings = Compilation(source, settings, log.info).verified()
        built = contents_of(fast)
        programs = self._on_live_state(built, source.state)
        for program in programs:
            program.warm_up()
        settings = dataclasses.replace(settings, builder=self.settings.builder.uncached())
        rebuilder = dataclasses.replace(new, settings=settings, model=model)._on_host(built)
        report = dataclasses.replace(built.report, tuning=contents.report.tuning)
        return dataclasses.replace(contents, programs=programs, report=report, rebuilder=rebuilder)

    def with_room(
        self, contents: Contents, program: Program, sizes: Mapping[str, int], tensors: Sequence[torch.Tensor] | None
    ) -> Contents:
        """Returns the contents with wider ranges for a program's sizes from data, verified on these tensors too."""
        index = contents.programs.index(program)
        observed = self.recipe.variants[index].capture.observed
        # Such a range ends where one of the model's tensors becomes empty, and cannot grow.
        if all(name in observed and size <= ceiling(observed[name].largest) // 2 for name, size in sizes.items()):
            return contents
        new = self.where_captured()
        for name, size in sizes.items():
            note_size(new.recipe.captures[index], name, size)
        recipe = new.recipe
        if tensors is not None:
            call = [each.detach().to(spec.dtype) for each, spec in zip(tensors, recipe.space.specs, strict=True)]
            recipe = dataclasses.replace(recipe, samples=[call, *recipe.samples])
        source = TorchSource.starting(recipe, None, self.settings)
        fast, settings = Compilation(source, self.settings, log.info).verified()
        built = contents_of(fast)
        if lost := set(built.report.fallbacks) - set(contents.report.fallbacks):
            raise UnsupportedError(str(min(lost, key=built.report.fallbacks.index)))
        programs = self._on_live_state(built, source.state)
        for each in programs:
            each.warm_up()
        report = dataclasses.replace(built.report, tuning=contents.report.tuning)
        rebuilder = dataclasses.replace(new, settings=settings)._on_host(built)
        return dataclasses.replace(contents, programs=programs, report=report, rebuilder=rebuilder)

    def unplaced(self, contents: Contents) -> Contents:
        settings = dataclasses.replace(self.settings, placed={})
        source = TorchSource.starting(self.where_captured().recipe, None, settings)
        built = contents_of(Compilation(source, settings, log.info).verified()[0])
        programs, rebuilder = self._on_live_state(built, source.state), dataclasses.replace(self, settings=settings)
        return dataclasses.replace(contents, programs=programs, report=built.report, rebuilder=rebuilder)

    def where_captured(self) -> "TorchRebuilder":
        """Returns a copy whose weights may be changed and computed with, each on the device where it was captured."""
        return self._copied(self.recipe.device, [])

    def _on_host(self, built: Contents) -> "TorchRebuilder":
        """Returns the copy to keep on the host. A weight that the plans hold byte for byte shares their memory."""
        plans = [Plan.unpack(plan) for plan, _ in built.engines()]
        return self._copied(_CPU, [array for plan in plans for array in views_in(plan.weights).values()])

    def _copied(self, device: torch.device, at_hand: Sequence[Any]) -> "TorchRebuilder":
        copiers = functools.cache(lambda device: Copier(device, at_hand))

        def copied(variant: Variant) -> Variant:
            held = {
                node: (name, copiers(device if device == _CPU else node.meta["val"].device)(value))
                for node, (name, value) in variant.capture.held.items()
            }
            return dataclasses.replace(variant, capture=dataclasses.replace(variant.capture, held=held))

        recipe = dataclasses.replace(self.recipe, variants=list(map(copied, self.recipe.variants)))
        return dataclasses.replace(self, recipe=recipe, weights=self.weights.copied(copiers(device)))

    def _capture_at(self, point: Point) -> Capture:
        self.agreement.require()
        in_torch = Selection.of("run_in_torch", self.settings.options, self.recipe.module_paths)
        late = capture_with_state(self.model, point, in_torch)
        for name in late.changed_buffers.keys() - self.live_state.keys():
            raise UnsupportedError(f"at these sizes the model changes '{name}', which other sizes have baked in")
        require_no_history(self.model, [*self.recipe.points, point])
        return late

    def _late_source(self, recipe: Recipe, state: State) -> TorchSource:
        return TorchSource(recipe, self.model.flat.call_eagerly, state)

    def _model_with(self, weights: Mapping[str, torch.Tensor]) -> Any:
        model = private_copy(self.model, parameters=True)
        own = Weights.of(model.flat.model)
        own.assign({key: value for key, value in weights.items() if key in own.tensors}, None)
        return model

    def _on_live_state(self, built: Contents, state: State) -> tuple[Program, ...]:
        """Returns the programs of `built`, switched from the `state` that they were verified on to the module's."""
        if not state:
            return built.programs
        swaps = {id(tensor): self.live_state[name] for name, tensor in state.items()}
        for buffers in (program.graph._buffers for program in built.programs):
            buffers.update({name: swaps.get(id(tensor), tensor) for name, tensor in buffers.items()})
        return tuple(Program(each.graph, each.signature, each.result) for each in built.programs)


def _key(name: str) -> str:
    """Returns the model's own name for a tensor that a capture holds."""
    return name.partition(".")[2]


def _by_key(state: State) -> State:
    return {_key(name): tensor for name, tensor in state.items()}
