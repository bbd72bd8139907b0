"""Times each heavy operator of a module inside its engine, and in the kernel that would run it outside."""

import collections
import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.cache import Cache, digest_of
from trtcore._base.progress import log
from trtcore._compiler import timing
from trtcore._compiler.plan_builder import PlanBuilder
from trtcore._compiler.settings import Timing
from trtcore._compiler.stages import launcher, ports_of, type_of
from trtcore._engines.layers import layer_name
from trtcore._engines.network import Layer, Network, deserialize_structure
from trtcore._engines.plan import Plan
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._runtime.operators import execute
from trtcore._runtime.profiling import timed_kernels
from trtcore._spec.signature import located, zeros

# The kinds of operator that run in trtcore's own kernels.
OWN_KERNELS = ("depthwise", "first", "fused", "last", "norm", "pooling", "quantized", "resize", "steps")
# The layers that a kernel is built around, and those that cost nothing once it has been.
_HEAVY_LAYERS = {"attention", "convolution", "group_normalization", "matmul", "pooling", "reduce", "resize"}
_FREE_LAYERS = {"cast", "constant", "identity", "permute", "reshape", "slice"}
# The events that time a kernel add about this much to it. With less than this to gain, an operator is not tried.
_EVENT_MILLISECONDS = 0.002
_LEAST_MILLISECONDS, _LEAST_SHARE = 0.004, 0.004
_MOST_COMPILED_AT_ONCE = 4
# A kernel's milliseconds, and the kind and the node of each layer in it.
_Kernel = tuple[float, list[tuple[str, int]]]


@dataclasses.dataclass(frozen=True)
class Heavy:
    """An operator that could run outside TensorRT, with the number and the graph of its engine."""

    engine: int
    graph: _C.Graph
    candidate: _C.Candidate

    @functools.cached_property
    def trial(self) -> _C.Graph:
        """What would run outside TensorRT. Making it rearranges the weights, so a rehearsal's is kept for timing."""
        return _C.trial(self.graph, self.candidate)


def _first_of_each_key(heavy: Sequence[Heavy]) -> dict[str, Heavy]:
    return {each.candidate.key: each for each in reversed(heavy)}


@dataclasses.dataclass
class _Inside:
    """The time of an operator's kernels in TensorRT, and the layers of other operators that are fused into them."""

    milliseconds: float = 0
    fused: int = 0


@dataclasses.dataclass(frozen=True)
class KnownTimes:
    """The cached times of operators, by their keys. `machine` has all else that a time depends on."""

    cache: Cache
    machine: Sequence[str]

    def of(self, keys: Iterable[str]) -> dict[str, Timing]:
        return {key: Timing(*json.loads(bytes(known))) for key in keys if (known := self.cache.read(self._entry(key)))}

    def add(self, key: str, times: Timing) -> Timing:
        self.cache.write(self._entry(key), json.dumps(times).encode())
        return times

    def _entry(self, key: str) -> str:
        return f"{digest_of(*self.machine, key).hex()}.timing"


@contextlib.contextmanager
def rehearsing(heavy: Sequence[Heavy], known: KnownTimes, device: torch.device) -> Iterator[None]:
    """Runs the operators that have no time yet once in the background, the heaviest first, until the block ends.

    First runs load cuDNN and cuBLAS and compile kernels, which takes seconds. One that fails does so again when timed.
    """

    def rehearse(each: Heavy) -> None:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            launcher(each.trial, device)

    untimed = [each for key, each in _first_of_each_key(heavy).items() if not known.of([key])]
    # The libraries get one thread, since cuBLAS keeps a workspace for each.
    libraries, own = ThreadPool(1), ThreadPool(_MOST_COMPILED_AT_ONCE)
    try:
        for each in sorted(untimed, key=lambda each: -each.candidate.work):
            (own if each.candidate.kind in OWN_KERNELS else libraries).apply_async(rehearse, [each])
        yield
    finally:
        for pool in libraries, own:
            pool.terminate()
        for pool in libraries, own:
            pool.join()


def operator_times(
    whole: CompiledModule, heavy: Sequence[Heavy], call: float, builder: PlanBuilder, known: KnownTimes
) -> dict[str, Timing]:
    """Returns the times for each key that counts in a call of so many milliseconds."""
    alike = collections.defaultdict(list)
    for each in heavy:
        alike[each.candidate.key].append(each)
    times, engines = known.of(alike), contents_of(whole).engines()

    @functools.cache
    def in_engine(engine: int) -> dict[tuple[int, str], _Inside]:
        own = [each for each in heavy if each.engine == engine]
        kernels = _labelled_kernels(engines[engine], own[0].graph, builder)
        # Two candidates for one operator absorb different nodes, so the time is shared out once for each.
        first, last = ({x.candidate.node: x.candidate for x in order} for order in (own[::-1], own))
        return _in_tensorrt(kernels, first, call) | _in_tensorrt(kernels, last, call)

    for key in alike.keys() - times.keys():
        # Other work may have disturbed some of them.
        inside = min((in_engine(x.engine)[x.candidate.node, key] for x in alike[key]), key=lambda x: x.milliseconds)
        if inside.milliseconds > max(_LEAST_MILLISECONDS, _LEAST_SHARE * call / len(alike[key])):
            times[key] = known.add(
                key, Timing(inside.milliseconds, _outside(alike[key][0], inside.fused, whole.device))
            )
    return times


def times_alone(heavy: Sequence[Heavy], builder: PlanBuilder, known: KnownTimes) -> dict[str, Timing]:
    """Returns the times for each key of a graph whose shapes change, with each operator in an engine of its own."""
    by_key, device = _first_of_each_key(heavy), builder.location.device
    times = known.of(by_key)
    for key in by_key.keys() - times.keys():
        with torch.cuda.device(device), torch.no_grad():
            launch = engine_launcher(by_key[key].trial, builder.uncached())
            inside = timing.kernel_milliseconds(launch, device)
        times[key] = known.add(key, Timing(inside, _outside(by_key[key], 0, device)))
    return times


def engine_launcher(trial: _C.Graph, builder: PlanBuilder) -> Callable[[], object]:
    """Builds an engine for a graph of fixed shapes, and returns a function that launches it."""
    signature = located(_C.Signature(*ports_of(trial)).replace(cuda_graphs=False), builder.location)
    plan = builder.plan(Network.of(trial.to_network(builder.limits, []), signature)).pack(builder.cache)
    inputs = [zeros(each, {}, builder.location.device) for each in signature.inputs]
    (launch := functools.partial(execute, plan, signature.text(), inputs, []))()
    return launch


def kernels_with_layers(engine: tuple[torch.Tensor, str]) -> Iterator[tuple[float, list[Layer]]]:
    """Times an engine, and yields each kernel's milliseconds with the network's layers in it."""
    network = deserialize_structure(bytes(Plan.unpack(engine[0]).network))
    return _timed_layers(engine, network.layers if isinstance(network, Network) else ())


def _timed_layers(engine: tuple[torch.Tensor, str], layers: Sequence[Any]) -> Iterator[tuple[float, list[Any]]]:
    named = {layer_name(layer, index): layer for index, layer in enumerate(layers)}
    for kernel in timed_kernels(*engine):
        yield max(kernel.milliseconds - _EVENT_MILLISECONDS, 0), [named[x] for x in kernel.labels if x in named]


def _labelled_kernels(engine: tuple[torch.Tensor, str], graph: _C.Graph, builder: PlanBuilder) -> list[_Kernel]:
    network = graph.to_network(builder.limits, [])
    return [(spent, [(x.kind, x.node) for x in held]) for spent, held in _timed_layers(engine, network.layers)]


def _in_tensorrt(
    kernels: Sequence[_Kernel], candidates: Mapping[int, _C.Candidate], call: float
) -> dict[tuple[int, str], _Inside]:
    """Shares the time of an engine's kernels among its heavy operators, which it returns by their nodes and keys."""
    owners = {node: each for each in candidates.values() for node in (each.node, *each.absorbed)}
    found = {node: _Inside() for node in candidates}
    unseen = call
    for milliseconds, held in kernels:
        unseen -= milliseconds if held else 0
        mains = {node for kind, node in held if kind in _HEAVY_LAYERS and node in candidates}
        if not mains and all(node in owners for _, node in held):
            mains = {owners[node].node for _, node in held}
        # TensorRT rounds and scales an 8-bit layer's rows in the kernels around its product, which may hold a norm too.
        for _, node in held if not mains else ():
            if node in candidates and candidates[node].kind == "quantized":
                found[node].milliseconds += milliseconds / len(held)
        work = sum(candidates[node].work for node in mains)
        for node in mains:
            found[node].milliseconds += milliseconds * candidates[node].work / work
            found[node].fused += sum(kind not in _FREE_LAYERS and other not in owners for kind, other in held)
    # Most steps of a loop name no layer, so recurrent layers share the time of a call that no layer accounts for.
    loops = {node: each.work for node, each in candidates.items() if each.kind in ("recurrent", "steps")}
    for node, work in loops.items():
        found[node].milliseconds += max(unseen, 0) * work / sum(loops.values())
    return {(node, candidates[node].key): each for node, each in found.items()}


def _outside(heavy: Heavy, fused: int, device: torch.device) -> float:
    """Returns an operator's milliseconds outside TensorRT, with those for the layers that are no longer fused.

    They need one more pass over its result, which is slower for a long formula. But a single layer, such as a residual
    sum, mostly joins the next kernel.
    """
    trial = heavy.trial
    with torch.cuda.device(device), torch.no_grad(), torch.autocast("cuda", enabled=False):
        try:
            launch = launcher(trial, device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            log.info("No kernel outside TensorRT takes %s: %s", heavy.candidate.key, error)
            return math.inf
        alone = timing.kernel_milliseconds(launch, device)
        if not (left := fused + heavy.candidate.leaves_bias):
            return alone
        shape, dtype = type_of(trial, trial.outputs[0])
        joins = left == 1 and heavy.candidate.kind in ("product", "fused")
        return alone + _one_pass(math.prod(shape), dtype, device) * (0.5 if joins else 1 if left < 5 else 1.4)


@functools.lru_cache
def _one_pass(elements: int, dtype: torch.dtype, device: torch.device) -> float:
    """Returns the milliseconds of reading and writing a tensor once."""
    return timing.kernel_milliseconds(torch.zeros(elements, dtype=dtype, device=device).neg, device)
