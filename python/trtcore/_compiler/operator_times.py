"""Times each heavy operator of a module inside its engine, and in the kernel that would run it outside."""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence

import torch

from trtcore._base import _C
from trtcore._base.cache import digest_of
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
OWN_KERNELS = ("depthwise", "norm", "pooling", "quantized")
# The layers that a kernel is built around, and those that cost nothing once it has been.
_HEAVY_LAYERS = {"attention", "convolution", "group_normalization", "matmul", "pooling"}
_FREE_LAYERS = {"cast", "constant", "identity", "permute", "reshape", "slice"}
# The events that time a kernel add about this much to it. With less than this to gain, an operator is not tried.
_EVENT_MILLISECONDS = 0.002
_LEAST_MILLISECONDS, _LEAST_SHARE = 0.005, 0.004


@dataclasses.dataclass(frozen=True)
class Heavy:
    """An operator that could run outside TensorRT, with the number and the graph of its engine."""

    engine: int
    graph: _C.Graph
    candidate: _C.Candidate


@dataclasses.dataclass
class _Inside:
    """The time of an operator's kernels in TensorRT, and the layers of other operators that are fused into them."""

    milliseconds: float = 0
    fused: int = 0


def operator_times(
    whole: CompiledModule, heavy: Sequence[Heavy], call: float, builder: PlanBuilder, machine: Sequence[str]
) -> dict[str, Timing]:
    """Returns the times for each key that counts in a call of so many milliseconds. They are cached by `machine`."""
    alike = collections.defaultdict(list)
    for each in heavy:
        alike[each.candidate.key].append(each)
    entries = {key: f"{digest_of(*machine, key).hex()}.timing" for key in alike}
    times = {key: Timing(*json.loads(bytes(known))) for key in alike if (known := builder.cache.read(entries[key]))}
    engines = contents_of(whole).engines()

    @functools.cache
    def in_engine(engine: int) -> dict[int, _Inside]:
        return _in_tensorrt(engines[engine], [each for each in heavy if each.engine == engine], call, builder)

    wanted = {}
    for key in alike.keys() - times.keys():
        # Other work may have disturbed some of them.
        inside = min((in_engine(x.engine)[x.candidate.node] for x in alike[key]), key=lambda x: x.milliseconds)
        if inside.milliseconds > max(_LEAST_MILLISECONDS, _LEAST_SHARE * call / len(alike[key])):
            wanted[key] = inside
    # trtcore's own kernels are compiled at their first run, which several threads can do at once.
    own = [alike[key][0] for key in wanted if alike[key][0].candidate.kind in OWN_KERNELS]
    list(builder.map(lambda each: launcher(_C.trial(each.graph, each.candidate), whole.device), own))
    for key, inside in wanted.items():
        times[key] = Timing(inside.milliseconds, _outside(alike[key][0], inside.fused, whole.device))
        builder.cache.write(entries[key], json.dumps(times[key]).encode())
    return times


def times_alone(heavy: Sequence[Heavy], builder: PlanBuilder, machine: Sequence[str]) -> dict[str, Timing]:
    """Returns the times for each key of a graph whose shapes change, with each operator in an engine of its own."""
    times, device = {}, builder.location.device
    for key, each in {each.candidate.key: each for each in heavy}.items():
        entry = f"{digest_of(*machine, key).hex()}.timing"
        if known := builder.cache.read(entry):
            times[key] = Timing(*json.loads(bytes(known)))
            continue
        with torch.cuda.device(device), torch.no_grad():
            launch = engine_launcher(_C.trial(each.graph, each.candidate), builder.uncached())
            times[key] = Timing(timing.kernel_milliseconds(launch, device), _outside(each, 0, device))
        builder.cache.write(entry, json.dumps(times[key]).encode())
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
    layers = {layer_name(x, at): x for at, x in enumerate(network.layers if isinstance(network, Network) else ())}
    for kernel in timed_kernels(*engine):
        yield max(kernel.milliseconds - _EVENT_MILLISECONDS, 0), [layers[x] for x in kernel.labels if x in layers]


def _in_tensorrt(
    engine: tuple[torch.Tensor, str], heavy: Sequence[Heavy], call: float, builder: PlanBuilder
) -> dict[int, _Inside]:
    """Shares the time of an engine's kernels among its heavy operators, which it returns by their nodes."""
    candidates = {each.candidate.node: each.candidate for each in heavy}
    owners = {node: each for each in candidates.values() for node in (each.node, *each.absorbed)}
    network = heavy[0].graph.to_network(builder.limits, [])
    layers = {layer_name(layer, index): (layer.kind, layer.node) for index, layer in enumerate(network.layers)}
    found = {node: _Inside() for node in candidates}
    unseen = call
    for kernel in timed_kernels(*engine):
        held = [layers[label] for label in kernel.labels if label in layers]
        milliseconds = max(kernel.milliseconds - _EVENT_MILLISECONDS, 0)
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
    loops = {node: each.work for node, each in candidates.items() if each.kind == "recurrent"}
    for node, work in loops.items():
        found[node].milliseconds += max(unseen, 0) * work / sum(loops.values())
    return found


def _outside(heavy: Heavy, fused: int, device: torch.device) -> float:
    """Returns an operator's milliseconds outside TensorRT, with those for the layers that are no longer fused.

    They need one more pass over its result. But a single layer, such as a residual sum, mostly joins the next kernel.
    """
    trial = _C.trial(heavy.graph, heavy.candidate)
    with torch.cuda.device(device), torch.no_grad(), torch.autocast("cuda", enabled=False):
        alone = timing.kernel_milliseconds(launcher(trial, device), device)
        if not (left := fused + heavy.candidate.leaves_bias):
            return alone
        shape, dtype = type_of(trial, trial.outputs[0])
        result = torch.zeros(shape, dtype=dtype, device=device)
        joins = left == 1 and heavy.candidate.kind == "product"
        return alone + timing.kernel_milliseconds(result.neg, device) * (0.5 if joins else 1)
