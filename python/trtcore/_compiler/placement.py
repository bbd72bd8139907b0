"""Chooses, by measurement, the heavy operators that run outside TensorRT because they are faster there."""

import collections
import contextlib
import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence

import torch

from trtcore._base import _C
from trtcore._base.cache import digest_of
from trtcore._base.errors import BuildError, InputError, LoadError, restoring
from trtcore._base.progress import Step, log
from trtcore._base.version import __version__
from trtcore._compiler import timing
from trtcore._compiler.operator_times import Heavy, KnownTimes, operator_times, rehearsing, times_alone
from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._compiler.priming import Build, priming
from trtcore._compiler.settings import Settings, Timing
from trtcore._compiler.source import Source
from trtcore._runtime.module import CompiledModule

# A module with less work than this, in multiplications, is over before another engine would have started.
_LEAST_WORK = 1e7
# An operator is faster alone than in a model, where its weights are not in the cache and an engine ends before it.
_LEAST_SHARE_SAVED, _BOUNDARY_MILLISECONDS = 0.04, 0.0003
# A kind of operator must promise this share of a call.
_LEAST_SHARE_OF_KIND = 0.01
_MOST_TRIED = 2
# A small kernel, such as one that TensorRT would have fused into a product.
_KERNEL_MILLISECONDS = 0.0015
_STAYING = "All operators stay in TensorRT"

Choice = Mapping[str, Timing]


def machine_of(builder: PlanBuilder, gpu: str) -> tuple[str, ...]:
    """Returns all that a time depends on besides the work, for the names under which times are cached."""
    return __version__, torch.__version__, gpu, builder.tensorrt.name, repr(builder.settings)


@contextlib.contextmanager
def unless_untimed(outcome: str) -> Iterator[None]:
    """Ends a block that times something, if it meets an error that need not stop the compile."""
    try:
        with restoring():
            yield
    except (BuildError, InputError, LoadError, torch.OutOfMemoryError) as error:
        log.info("%s, since they could not be timed: %s", outcome, error)


@dataclasses.dataclass(frozen=True)
class Placer:
    """Times a model's heavy operators in TensorRT and outside it, and confirms the choice on the whole module."""

    source: Source
    settings: Settings
    step: Step

    def fastest(self) -> tuple[CompiledModule | None, Settings]:
        """Returns the settings with the operators to place, and their module if timing has built it."""
        settings = self.settings
        if (
            not settings.options.fallback
            # cuDNN and cuBLAS follow PyTorch's settings for TF32.
            or not settings.options.tf32
            or (self.source.space.symbols and not self._decodes())
            or not (gpu := timing.timed_gpu(settings.builder))
        ):
            return None, settings
        graphs = self.source.engine_graphs(settings)
        heavy = [Heavy(engine, graph, each) for engine, graph in enumerate(graphs) for each in _C.candidates(graph)]
        if sum(each.candidate.work for each in heavy) < _LEAST_WORK:
            return None, settings
        builder, options = settings.builder, settings.options
        times = KnownTimes(builder.cache, machine_of(builder, gpu))
        if self.source.space.symbols:
            return None, self._with(self._for_smallest_sizes(heavy, times) if len(graphs) > 1 else {})
        model = *(node.op for graph in graphs for node in graph.nodes), *(each.candidate.key for each in heavy)
        name = digest_of(*times.machine, *model, repr((options.cuda_graphs, options.tune))).hex()
        # The engines of every choice have most of their kernels in common.
        placer, entry = (
            dataclasses.replace(self, settings=dataclasses.replace(settings, builder=builder.of_family(name))),
            f"{name}.timing",
        )
        if (known := builder.cache.read(entry)) is not None:
            return None, placer._with({key: Timing(*each) for key, each in json.loads(bytes(known)).items()})
        with contextlib.ExitStack() as rehearsals:
            rehearsals.enter_context(rehearsing(heavy, times, builder.location.device))
            whole = self.source.build(placer.settings, self.step)
            unlike = len({each.candidate.key for each in heavy})
            with unless_untimed(_STAYING), priming(self.source, builder, whole, unlike) as build:
                whole.warmup()
                rehearsals.close()
                fast, choice = placer._confirmed(whole, heavy, times, build)
                builder.cache.write(entry, json.dumps(choice).encode())
                return fast, placer._with(choice)
        return whole, settings

    def _decodes(self) -> bool:
        """Says whether the smallest sizes of a range have a profile of their own, as in a generator's step."""
        space = self.source.space
        return self.settings.options.specialize and {x.name: x.low for x in space.symbols} in space.optimal_points()

    def _for_smallest_sizes(self, heavy: Sequence[Heavy], known: KnownTimes) -> Choice:
        """Returns the operators that gain at those sizes. It is for a module that has several engines anyway.

        Whole calls are not timed, since that would take a second build with every profile.
        """
        self.step("Timing the heavy operators")
        with unless_untimed(_STAYING):
            times = times_alone(heavy, self.settings.builder, known)
            return {key: each for key, each in times.items() if each.gain > _KERNEL_MILLISECONDS}
        return {}

    def _with(self, choice: Choice) -> Settings:
        return dataclasses.replace(self.settings, placed=choice)

    def _confirmed(
        self, whole: CompiledModule, heavy: Sequence[Heavy], known: KnownTimes, build: Build
    ) -> tuple[CompiledModule, Choice]:
        """Returns the fastest of the module with nothing placed and those that the operators' times suggest."""
        self.step("Timing the heavy operators")
        space, tunes = self.source.space, self.settings.options.tune
        call = timing.milliseconds({0: whole}, space)[0]
        times = operator_times(whole, heavy, call, self.settings.builder, known)
        best: tuple[CompiledModule, Choice] = whole, {}
        for choice in _promising(heavy, times, call)[: None if tunes else _MOST_TRIED]:
            self.step(f"Trying {sum(each.candidate.key in choice for each in heavy)} operators outside TensorRT")
            fast = build(self._with(choice))
            before, after = timing.milliseconds(dict(enumerate((best[0], fast))), space).values()
            log.info("A call takes %.3f ms with them outside, against %.3f ms", after, before)
            if after < before * (1 - timing.LEAST_GAIN):
                best = fast, choice
                if not tunes:
                    break
        return best


def _promising(heavy: Sequence[Heavy], times: Mapping[str, Timing], call: float) -> list[Choice]:
    """Returns the choices to try, for a call of so many milliseconds.

    The first has every kind of operator that promises a gain, and the second only the most promising kind. The rest
    lie between them.
    """
    gains, keys = collections.defaultdict[str, float](float), collections.defaultdict[str, list[str]](list)
    # Of two kernels for one operator, the one that gains more comes last.
    timed = sorted((x for x in heavy if x.candidate.key in times), key=lambda x: times[x.candidate.key].gain)
    for candidate in {(each.engine, each.candidate.node): each.candidate for each in timed}.values():
        own = times[candidate.key]
        if (gain := own.gain - _BOUNDARY_MILLISECONDS) > _LEAST_SHARE_SAVED * own.inside:
            gains[candidate.kind] += gain
            keys[candidate.kind].append(candidate.key)
    kinds = sorted((kind for kind in gains if gains[kind] > _LEAST_SHARE_OF_KIND * call), key=lambda kind: -gains[kind])
    sets = [kinds[:count] for count in dict.fromkeys([len(kinds), *range(1, len(kinds))])]
    worthwhile = [each for each in sets if sum(map(gains.__getitem__, each)) > 2 * timing.LEAST_GAIN * call]
    return [{key: times[key] for kind in each for key in keys[kind]} for each in worthwhile]
