"""Defines `TorchSource`, which presents a captured PyTorch model to the compiler."""

import contextlib
import functools
import itertools
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence

import torch
from torch.fx import Node

from trtcore._base import _C
from trtcore._base.accuracy import Bounds
from trtcore._base.errors import BuildError, InputError, UnsupportedError, first_line
from trtcore._base.progress import Step, log
from trtcore._compiler.diagnosis import Cuts, Diagnosis
from trtcore._compiler.precision.treatments import BY_HAND, BY_SEARCH
from trtcore._compiler.settings import Settings
from trtcore._frontends.pytorch.assembly import Assembly
from trtcore._frontends.pytorch.capture.coverage import Variant
from trtcore._frontends.pytorch.capture.nodes import place_of
from trtcore._frontends.pytorch.capture.selection import Selection
from trtcore._frontends.pytorch.core_graph import CoreGraph
from trtcore._frontends.pytorch.cuts import TorchCuts, fault_in_capture
from trtcore._frontends.pytorch.data_sizes import DataSizes, observe
from trtcore._frontends.pytorch.dependence import dtypes_in
from trtcore._frontends.pytorch.padding import padding_entries
from trtcore._frontends.pytorch.parts import EnginePart, built
from trtcore._frontends.pytorch.peaks import calibrate, needs_calibration
from trtcore._frontends.pytorch.quantization import quantize_layers
from trtcore._frontends.pytorch.recipe import Recipe
from trtcore._frontends.pytorch.rows import why_rows_may_mix
from trtcore._frontends.pytorch.running import GraphRunner
from trtcore._frontends.pytorch.verify import Original, Pair
from trtcore._frontends.pytorch.work import shares
from trtcore._runtime.contents import Contents
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._runtime.program import Program
from trtcore._spec.report import Fallback, Pin, Report, counted, listing, operations
from trtcore._spec.signature import located, parsed

_CPU = torch.device("cpu")


class TorchSource:
    """The compiler's `Source` for a captured PyTorch model.

    Verification compares with `original`, or with the captured graphs if that is None. `state` has the tensors that
    calls change, by their names in the captures. All modules that this source builds share them.
    """

    def __init__(self, recipe: Recipe, original: Original | None, state: Mapping[str, torch.Tensor]) -> None:
        self.space = recipe.space
        self.state = state
        self._recipe = recipe
        self._original = original
        # The core graphs on which placement is being tried, for the options and pins that they were made with.
        self._kept: dict[Hashable, tuple[CoreGraph, list[Pin]]] = {}
        # The share of the work that the latest build left outside the engines unasked, and the first cause of it.
        self.work_outside: tuple[float, Fallback] | None = None

    @classmethod
    def starting(cls, recipe: Recipe, original: Original | None, settings: Settings) -> "TorchSource":
        """Returns a source whose modules begin with a copy of the state that the model was captured in."""
        changed = {name: value for each in recipe.captures for name, value in each.changed_buffers.items()}
        device = settings.builder.location.device
        return cls(recipe, original, {name: value.to(device, copy=True) for name, value in changed.items()})

    @functools.cached_property
    def _not_batchable(self) -> str | None:
        return why_rows_may_mix(self._recipe)

    def dtypes(self) -> set[torch.dtype]:
        return {dtype for capture in self._recipe.captures for dtype in dtypes_in(capture)}

    def calibrate(self, settings: Settings, step: Step) -> None:
        if needs_calibration(self._recipe.captures, settings.options):
            step("Calibrating")
            self.forget_calibration()
            calibrate(self._calls(self._recipe.samples), settings.options)
        if any(DataSizes(each).origins for each in self._recipe.variants):
            step("Measuring the sizes that depend on data")
            observe(self._calls(self._recipe.samples))

    def forget_calibration(self) -> None:
        for capture in self._recipe.captures:
            capture.peaks = {}

    def report(self, settings: Settings, step: Step) -> Report:
        report = settings.builder.new_report()
        for variant in self._recipe.variants:
            step("Converting")
            graph, pins = self._core_graph(variant, settings)
            self._describe(report, graph, pins, assembly := Assembly(graph, settings, self.state))
            for part in assembly.engines:
                _list_engine(report, part, None)
        report.not_batchable = self._not_batchable
        self._recipe.restate(report)
        return report

    def engine_graphs(self, settings: Settings) -> list[_C.Graph]:
        self._kept = {_key(each, settings): self._core_graph(each, settings) for each in self._recipe.variants}
        # Nothing is placed out of an engine whose shapes depend on data.
        return [
            _C.Graph() if each.data_sizes else graph.optimized(each)
            for graph, _ in self._kept.values()
            for each in graph.segments
            if graph.needs_engine(each)
        ]

    def build(self, settings: Settings, step: Step) -> CompiledModule:
        recipe, report, location = self._recipe, settings.builder.new_report(), settings.builder.location
        programs = tuple(self._program(variant, settings, report, step) for variant in recipe.variants)
        report.not_batchable = self._not_batchable
        recipe.restate(report)
        call = _C.Signature(self.space.bindings, symbols=self.space.symbols, cast_inputs=settings.options.cast_inputs)
        contents = Contents(recipe.form, located(call, location), programs, report)
        return CompiledModule(contents, {**recipe.attributes, "device": location.device})

    def check(self, fast: CompiledModule, bounds: Bounds, step: Step) -> None:
        for runner, tensors in self._calls(self._recipe.samples[:1]):
            step(f"Verifying for shapes {[list(each.shape) for each in tensors]}")
            self._pair(fast, runner, tensors, bounds).verify()
        # TensorRT compiles each bucket's kernels anew, and may get one bucket wrong.
        for point in self._buckets(fast) if fast.report.executor == "tensorrt" else ():
            # A bucket may lie past the sizes that the model takes.
            with contextlib.suppress(InputError):
                self.check_call(fast, self.space.examples(point, _CPU), bounds)

    def _buckets(self, fast: CompiledModule) -> list[dict[str, int]]:
        """Returns the sizes of the module's buckets, except those that are verified anyway."""
        usual = self.space.optimal_points()[0]
        signatures = (parsed(text) for _, text in contents_of(fast).engines())
        buckets = (bucket for each in signatures if each.padding for bucket in each.optimal)
        points = dict.fromkeys(tuple((name, each.get(name, usual[name])) for name in usual) for each in buckets)
        return [point for point in map(dict, points) if point not in self._recipe.points]

    def check_call(self, fast: CompiledModule, tensors: Sequence[torch.Tensor], bounds: Bounds) -> None:
        self._pair(fast, self._runner_for(tensors), tensors, bounds).verify_call()

    def _pair(self, fast: CompiledModule, runner: GraphRunner, tensors: Sequence[torch.Tensor], bounds: Bounds) -> Pair:
        return Pair(fast, runner, self._original or runner.call, tensors, bounds)

    def fault_in_reading(self, tensors: Sequence[torch.Tensor], bounds: Bounds) -> Diagnosis | None:
        runner = self._runner_for(tensors)
        return None if self._original is None else fault_in_capture(runner, self._original, tensors, bounds)

    def cut(self, settings: Settings, tensors: Sequence[torch.Tensor]) -> Cuts:
        stateless = TorchSource(self._recipe, None, {})

        def program(variant: Variant, own: Settings, in_torch: Container[Node] | None) -> Program:
            return stateless._program(variant, own, own.builder.new_report(), log.debug, in_torch)

        return TorchCuts(self._runner_for(tensors), settings, self.dtypes(), tensors, program)

    def _runner_for(self, tensors: Sequence[torch.Tensor]) -> GraphRunner:
        if (runner := self._recipe.runner_for(tensors)) is None:
            raise InputError(f"the model was not compiled for the shapes {[tuple(each.shape) for each in tensors]}")
        return runner

    def _calls(self, samples: Sequence[Sequence[torch.Tensor]]) -> Iterator[tuple[GraphRunner, Sequence[torch.Tensor]]]:
        for tensors in itertools.chain((self.space.examples(point, _CPU) for point in self._recipe.points), samples):
            if (runner := self._recipe.runner_for(tensors)) is not None:
                yield runner, tensors

    def _core_graph(
        self,
        variant: Variant,
        settings: Settings,
        in_torch: Container[Node] | None = None,
        refused: Mapping[Node, str] | None = None,
    ) -> tuple[CoreGraph, list[Pin]]:
        """Has the C++ core divide a capture and choose its precision. Returns its graph, and the pins."""
        if in_torch is None and not refused and (kept := self._kept.get(_key(variant, settings))):
            return kept
        options, paths = settings.options, self._recipe.module_paths
        in_torch = Selection.of("run_in_torch", options, paths) if in_torch is None else in_torch
        in_fp32 = Selection.of("keep_fp32", options, paths)

        def reason_to_pin(node: Node) -> str | None:
            return BY_HAND if node in in_fp32 else BY_SEARCH if place_of(node) in settings.pinned else None

        graph = CoreGraph(
            variant, self.state.keys(), in_torch, settings.builder.limits, options.engine_operators, refused
        )
        pins = graph.choose_treatments(options, reason_to_pin)
        return graph, pins + quantize_layers(graph, settings, self.state.keys(), reason_to_pin)

    def _describe(self, report: Report, graph: CoreGraph, pins: list[Pin], assembly: Assembly) -> None:
        """Adds all of a capture but its engines to the report."""
        # Another capture of the same model repeats the entries of the first.
        listed = set(report.fallbacks)
        report.fallbacks += [each for each in graph.fallbacks() if each not in listed]
        report.pins = list(dict.fromkeys(report.pins + pins))
        report.placements += assembly.placements
        # The first capture is that of the optimal sizes.
        if graph.variant is self._recipe.variants[0]:
            report.work_share, self.work_outside = shares(graph.work())

    def _program(
        self, variant: Variant, settings: Settings, report: Report, step: Step, in_torch: Container[Node] | None = None
    ) -> Program:
        builder, refused = settings.builder, dict[Node, str]()
        while True:
            step("Converting")
            graph, pins = self._core_graph(variant, settings, in_torch, refused)
            if not settings.options.fallback and (unwanted := graph.fallbacks(asked_for=False)):
                raise UnsupportedError(
                    f"fallback=False, but {len(unwanted)} of the model's operators cannot run in TensorRT "
                    f"(trtcore.explain lists them all):{listing(unwanted)}"
                )
            assembly = Assembly(graph, settings, self.state)
            parts, engines, before = assembly.engines, [], len(refused)
            step(f"Building {counted(len(parts), 'engine')} ({sum(len(each.network.layers) for each in parts)} layers)")
            for part, plan in builder.map(functools.partial(built, builder), parts):
                if not isinstance(plan, BuildError):
                    engines.append((part, plan.pack(builder.cache), len(plan.engine)))
                    continue
                assert part.resumed is not None
                reason = f"its size depends on data, and its engine failed to build ({first_line(plan)})"
                refused |= {graph.nodes[at]: reason for at in part.resumed.nodes}
            if len(refused) == before:
                break
        self._describe(report, graph, pins, assembly)
        for part, _, size in engines:
            _list_engine(report, part, size)
        return assembly.program([(part, plan) for part, plan, _ in engines])


def _key(variant: Variant, settings: Settings) -> Hashable:
    return id(variant), id(settings.options), settings.pinned, frozenset(settings.unquantized.items())


def _list_engine(report: Report, part: EnginePart, size_bytes: int | None) -> None:
    report.padding += padding_entries(part.signature, part.why_unpadded, len(report.engines))
    report.operations += operations(part.places, len(report.engines))
    report.engines.append(part.info(size_bytes))
