"""A captured model with its options: all that making a module needs, without the model."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import torch
from torch.fx import Node

from trtcore._accuracy import Bounds
from trtcore._build.assembly import Assembly, EnginePart, engine_part
from trtcore._build.maker import Maker
from trtcore._build.packed_weights import views_in
from trtcore._build.plan import Plan
from trtcore._build.refit import Update
from trtcore._call import CallForm
from trtcore._capture.coverage import Variant, variant_at
from trtcore._capture.dependence import dtypes_in
from trtcore._capture.export import CaptureError
from trtcore._capture.lowering import Lowered
from trtcore._capture.model import Subject
from trtcore._capture.nodes import place_of
from trtcore._capture.running import Graph
from trtcore._capture.selection import Selection
from trtcore._capture.space import Point, ShapeSpace
from trtcore._capture.stateful import capture_with_state, require_no_history
from trtcore._errors import InputError, UnsupportedError, naming_errors
from trtcore._isolation import private_copy
from trtcore._module import CompiledModule
from trtcore._options import Options
from trtcore._precision.peaks import calibrate, needs_calibration
from trtcore._precision.search import places_to_keep
from trtcore._precision.treatments import BY_HAND, BY_SEARCH
from trtcore._progress import Step, log
from trtcore._report import Place, Report, listing, operations
from trtcore._runtime.program import Program, describe_tensors
from trtcore._runtime.signature import Signature
from trtcore._verify import Original, verify
from trtcore._weights import Copier, Weights

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Recipe:
    options: Options
    maker: Maker
    form: CallForm
    attributes: Mapping[str, Any]
    space: ShapeSpace
    variants: list[Variant]
    # Where the graphs run in PyTorch.
    device: torch.device
    # Calls to calibrate and verify with: examples at these points, and the user's own.
    points: Sequence[Point]
    samples: Sequence[list[torch.Tensor]]
    in_torch: Selection
    in_fp32: Selection
    # The model, only while sizes remain that have not been captured.
    subject: Subject | None
    # What the search has left in float32.
    kept: frozenset[Place] = frozenset()
    # The module's own copies of the buffers that calls change.
    state: Mapping[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    # By the model's keys. They share memory with the tensors that the variants hold.
    weights: Weights = dataclasses.field(default_factory=Weights)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recipe":
        return dataclasses.replace(self, variants=list(self.variants), state=copy.deepcopy(self.state, memo))

    def prepared(self, step: Step) -> "Recipe":
        """With fresh state, and calibrated."""
        captures = [variant.capture for variant in self.variants]
        changed = {name: value for each in captures for name, value in each.changed_buffers.items()}
        if needs_calibration(captures, self.options):
            step("Calibrating")
            for each in captures:
                each.peaks = {}
            calibrate(self._calls(self.samples), self.options)
        state = {name: value.to(self.maker.placement.device, copy=True) for name, value in changed.items()}
        return dataclasses.replace(self, state=state)

    @property
    def state_by_key(self) -> dict[str, torch.Tensor]:
        """The state, by the names that the model has for it."""
        return {_key(name): tensor for name, tensor in self.state.items()}

    def exact(self) -> "Recipe":
        """In the model's own precision."""
        return dataclasses.replace(self, options=self.options.exact())

    def graph_for(self, tensors: Sequence[torch.Tensor]) -> Graph | None:
        return next((graph for each in self.variants if (graph := Graph(each, self.device)).takes(tensors)), None)

    def _calls(self, samples: Sequence[list[torch.Tensor]]) -> Iterator[tuple[Graph, list[torch.Tensor]]]:
        for tensors in itertools.chain((self.space.examples(point, _CPU) for point in self.points), samples):
            if (graph := self.graph_for(tensors)) is not None:
                yield graph, tensors

    @property
    def bounds(self) -> Bounds:
        dtypes = [dtype for variant in self.variants for dtype in dtypes_in(variant.capture)]
        return Bounds.of([*dtypes, self.options.precision], self.options.quantize)

    def _lower(self, variant: Variant, report: Report) -> Lowered:
        def kept(node: Node) -> str | None:
            return BY_HAND if node in self.in_fp32 else BY_SEARCH if place_of(node) in self.kept else None

        lowered = Lowered(variant, self.state.keys(), self.in_torch, self.maker.limits, self.options.engine_operators)
        # Another capture of the same model repeats the entries of the first.
        listed = set(report.fallbacks)
        report.fallbacks += [each for each in lowered.fallbacks() if each not in listed]
        report.pins = list(dict.fromkeys(report.pins + lowered.choose_treatments(self.options, kept)))
        for index, segment in enumerate((each for each in lowered.segments if each.engine), len(report.engines)):
            report.operations += operations(lowered.places(segment), index)
        return lowered

    def explanation(self, step: Step) -> Report:
        report = self.maker.new_report()
        for variant in self.variants:
            step("Converting")
            lowered = self._lower(variant, report)
            report.engines += [
                engine_part(lowered, each, self.options).info(None) for each in lowered.segments if each.engine
            ]
        return report

    def program(self, variant: Variant, report: Report, step: Step) -> Program:
        def plan(part: EnginePart) -> torch.Tensor:
            step(f"Building engine {len(report.engines)} ({len(part.network.layers)} layers)")
            made = self.maker.plan(part.network)
            report.engines.append(part.info(len(made.engine)))
            return made.pack(self.maker.cache)

        step("Converting")
        lowered = self._lower(variant, report)
        refused = [each for each in lowered.fallbacks() if not each.reason.startswith("run_in_torch")]
        if refused and not self.options.fallback:
            raise UnsupportedError(
                f"fallback=False, but {len(refused)} of the model's operators cannot run in TensorRT "
                f"(trtcore.explain lists them all):{listing(refused)}"
            )
        return Assembly(lowered, self.options, self.maker.placement, self.state).program(plan)

    def module(self, step: Step) -> CompiledModule:
        report = self.maker.new_report()
        return self._module_of([self.program(variant, report, step) for variant in self.variants], report)

    def _module_of(self, programs: Sequence[Program], report: Report) -> CompiledModule:
        placement = self.maker.placement
        entry = Signature(self.space.bindings, symbols=self.space.symbols, cast_inputs=self.options.cast_inputs)
        attributes = {**self.attributes, "device": placement.device}
        return CompiledModule(self.form, entry.text(placement), programs, report, attributes)

    def verified(self, original: Original | None, step: Step) -> tuple[CompiledModule, "Recipe"]:
        """The module, and the recipe with what it has to keep in float32. With no model, the graphs stand in."""

        def check(fast: CompiledModule, bounds: Bounds) -> None:
            for graph, tensors in self._calls(self.samples[:1]):
                step(f"Verifying for shapes {[list(each.shape) for each in tensors]}")
                verify(fast, graph, original or graph.call, tensors, bounds)

        def attempt(kept: Set[Place]) -> CompiledModule:
            return dataclasses.replace(self, kept=frozenset(kept), maker=self.maker.uncached()).module(log.debug)

        fast = self.module(step)
        if self.options.verify and (kept := places_to_keep(fast, attempt, check, self.bounds, step)):
            recipe = dataclasses.replace(self, kept=kept)
            check(fast := recipe.module(step), self.bounds)
            return fast, recipe
        return fast, self

    def recapture(self, tensors: Sequence[torch.Tensor], report: Report) -> Program:
        """A verified program for sizes that no capture covers yet. `report` gains its engines."""
        assert self.subject is not None
        with naming_errors("compiling for new sizes"), torch.inference_mode(False), torch.no_grad():
            try:
                late = capture_with_state(self.subject, point := self.space.point_of(tensors), self.in_torch)
            except CaptureError as error:
                shapes = [shape for _, shape in describe_tensors(tensors)]
                raise InputError(f"the model does not work for the shapes {shapes}: {error}") from error
            for name in late.changed_buffers.keys() - self.state.keys():
                raise UnsupportedError(f"at these sizes the model changes '{name}', which other sizes have baked in")
            require_no_history(self.subject, [*self.points, point])
            variant, grown = variant_at(self.space, late), copy.deepcopy(report)
            graph = Graph(variant, self.device)
            tensors = [each.detach().to(spec.dtype) for each, spec in zip(tensors, self.space.specs, strict=True)]
            calibrate([(graph, tensors)], self.options)
            # Other threads may be advancing the module's own state.
            state = {name: value.clone() for name, value in self.state.items()}
            trial = dataclasses.replace(self, variants=[variant], state=state)
            program = trial.program(variant, grown, log.info)
            if self.options.verify:
                fast = trial._module_of([program], grown)
                verify(fast, graph, self.subject.flat.call_eagerly, tensors, trial.bounds)
        vars(report).update(vars(grown))
        # So that new weights reach it too.
        own = self.weights.tensors
        late.held = {node: (name, own.get(_key(name), x)) for node, (name, x) in late.held.items()}
        self.variants.append(variant)
        return trial._with_state(program, self.state)

    def _with_state(self, program: Program, state: Mapping[str, torch.Tensor]) -> Program:
        """One of this recipe's programs, changed to keep its state in other tensors."""
        if not state:
            return program
        swaps, buffers = {id(self.state[name]): tensor for name, tensor in state.items()}, program.graph._buffers
        buffers.update({name: swaps.get(id(tensor), tensor) for name, tensor in buffers.items()})
        return Program(program.graph, program.signature, program.result)

    def moved(self, device: torch.device, into: CompiledModule | None = None) -> "Recipe":
        """With copies of the weights: on the CPU, or each where it was captured.

        On the CPU, those that the plans of `into` hold are not copied again. Such a recipe must be moved before use.
        """
        plans = [Plan.unpack(plan) for program in into._programs for plan, _ in program.engines()] if into else []
        at_hand = [array for plan in plans for array in views_in(plan.weights).values()]
        copiers = functools.cache(lambda device: Copier(device, at_hand))

        def moved(variant: Variant) -> Variant:
            held = {
                node: (name, copiers(device if device == _CPU else node.meta["val"].device)(value))
                for node, (name, value) in variant.capture.held.items()
            }
            return dataclasses.replace(variant, capture=dataclasses.replace(variant.capture, held=held))

        return dataclasses.replace(
            self, variants=list(map(moved, self.variants)), weights=self.weights.copied(copiers(device))
        )

    def detached(self, model: torch.nn.Module | None, fast: CompiledModule) -> "Recipe":
        """One that later changes to the model do not reach, and that holds no GPU memory of the model's."""
        specs = [copy.copy(spec) for spec in self.space.specs]
        for spec in specs:
            spec.example = None if spec.example is None else spec.example.detach().to(_CPU, copy=True)
        space = dataclasses.replace(self.space, specs=specs)
        weights = Weights.of(model)
        # State need not be a buffer of the model's.
        weights = dataclasses.replace(weights, tensors={**self.state_by_key, **weights.tensors})
        return dataclasses.replace(self, space=space, weights=weights).moved(_CPU, fast)

    def updated(
        self, state_dict: Mapping[str, torch.Tensor], earlier: Sequence[Program], refit: bool
    ) -> tuple[CompiledModule, "Recipe"]:
        """A module with other weights. It shares this one's state, which calls may go on advancing meanwhile."""
        update = Update([Plan.unpack(plan) for program in earlier for plan, _ in program.engines()], refit)
        recipe = dataclasses.replace(self.moved(self.device), kept=frozenset(), maker=self.maker.updating(update))
        read = [value for each in recipe.variants for node, (_, value) in each.capture.held.items() if node.users]
        read += [recipe.weights.tensors[key] for key in self.state_by_key]
        recipe.weights.assign(state_dict, None if self.subject else read)
        if self.subject is not None:
            subject = private_copy(self.subject, parameters=True)
            weights = Weights.of(subject.flat.model)
            weights.assign({key: value for key, value in state_dict.items() if key in weights.tensors}, None)
            recipe = dataclasses.replace(recipe, subject=subject)
        fast, recipe = recipe.prepared(log.info).verified(None, log.info)
        fast._install([recipe._with_state(each, self.state) for each in fast._programs])
        recipe = dataclasses.replace(recipe, maker=self.maker.uncached(), state=self.state)
        return fast.warmup(), recipe.moved(_CPU, fast)


def _key(name: str) -> str:
    """The model's own name for a tensor that a capture holds."""
    return name.partition(".")[2]
