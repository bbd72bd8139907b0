"""Chooses, by measurement, the layers that stay in their float type because 8 bits do not make them faster."""

import collections
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence

from trtcore._base.cache import digest_of
from trtcore._base.progress import Step, log
from trtcore._compiler import timing
from trtcore._compiler.operator_times import kernels_with_layers
from trtcore._compiler.placement import Placer, machine_of, unless_untimed
from trtcore._compiler.settings import Settings
from trtcore._compiler.source import Source
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._spec.report import Place, describe_place

# The formats whose purpose is speed. The others also save memory, so they are kept whatever they cost.
_FOR_SPEED = ("int8", "fp8")
_PRODUCTS = {"convolution", "matmul"}
# A kernel that holds such a layer of another operator would run with or without the quantisation that has joined it.
_NEEDED_ANYWAY = {"attention", "group_normalization", "normalization", "permute", "pooling", "reduce", "softmax"}

Built = tuple[CompiledModule, Settings]


@dataclasses.dataclass(frozen=True)
class QuantizationTimer:
    """Times a model's layers in 8 bits and without, each where placement puts it, and confirms that on whole calls."""

    source: Source
    settings: Settings
    step: Step

    def fastest(self) -> tuple[CompiledModule | None, Settings]:
        """Returns the settings with the layers to leave and the operators to place, and their module if it is built."""
        settings, builder = self.settings, self.settings.builder
        if settings.options.quantize not in _FOR_SPEED or not (gpu := timing.timed_gpu(builder)):
            return self._placed({})
        graphs = self.source.engine_graphs(settings)
        operations = self.source.report(settings, log.debug).operations
        if not (layers := list(dict.fromkeys(Place.of(each) for each in operations if each.quantized))):
            return self._placed({})
        model = (f"{node.op}{graph.shape(x)}" for graph in graphs for node in graph.nodes for x in node.outputs)
        calls = self.source.space.optimal_points(), settings.options.fallback, settings.options.cuda_graphs
        entry = f"{digest_of(*machine_of(builder, gpu), *model, repr(operations), repr(calls)).hex()}.timing"
        if (known := builder.cache.read(entry)) is not None:
            return self._placed({Place(*place): reason for place, reason in json.loads(bytes(known))})
        quantized = self._built({})
        with unless_untimed("All layers stay quantised"):
            fast, settings = self._confirmed(quantized, layers)
            builder.cache.write(entry, json.dumps(list(settings.unquantized.items())).encode())
            return fast, settings
        return quantized

    def _placed(self, unquantized: Mapping[Place, str]) -> tuple[CompiledModule | None, Settings]:
        return Placer(self.source, dataclasses.replace(self.settings, unquantized=unquantized), self.step).fastest()

    def _built(self, unquantized: Mapping[Place, str]) -> Built:
        fast, settings = self._placed(unquantized)
        return self.source.build(settings, self.step) if fast is None else fast, settings

    def _confirmed(self, quantized: Built, layers: Sequence[Place]) -> Built:
        """Returns the fastest of the modules with all layers quantised, with none, and with those that gain."""
        name = self.settings.options.quantize
        self.step(f"Timing the layers with and without {name}")
        plain = self._built(dict.fromkeys(layers, f"whole calls are no faster with {name}"))
        narrow, wide = (_layer_times(fast, layers) for fast, _ in (quantized, plain))
        slower = {
            each: f"it takes {narrow[each]:.3f} ms with {name}, and {wide[each]:.3f} ms without"
            for each in layers
            if narrow[each] >= wide[each]
        }
        choices = [plain, quantized, *([self._built(slower)] if 0 < len(slower) < len(layers) else [])]
        times = timing.milliseconds({at: fast for at, (fast, _) in enumerate(choices)}, self.source.space)
        log.info("A call takes %s ms with no layer quantised, with all, and with those that gain", [*times.values()])
        # Rounding costs accuracy, so it must gain more than noise.
        times[0] *= 1 - timing.LEAST_GAIN
        return choices[min(times, key=times.__getitem__)]


def _layer_times(fast: CompiledModule, layers: Sequence[Place]) -> dict[Place, float]:
    """Returns the milliseconds of each layer, with the kernels that only quantise its input or scale its result."""
    origins = {describe_place(*each) for each in layers}
    spent = collections.defaultdict[str, float](float)
    for each in fast.report.placements:
        spent[describe_place(each.op, each.module, each.source)] += each.milliseconds
    for engine in contents_of(fast).engines():
        for milliseconds, held in kernels_with_layers(engine):
            own = [(x.kind, x.origin) for x in held if x.origin in origins]
            payers = {origin for kind, origin in own if kind in _PRODUCTS}
            if not payers and not any(x.kind in _NEEDED_ANYWAY for x in held if x.origin not in origins):
                payers = {origin for _, origin in own}
            for origin in payers:
                spent[origin] += milliseconds / len(payers)

    def in_turn() -> Iterator[float]:
        # Keys and values that were merged into the queries' product have no kernel, and share its fate.
        latest = 0.0
        for each in layers:
            yield (latest := spent.get(describe_place(*each), latest))

    return dict(zip(layers, in_turn(), strict=True))
