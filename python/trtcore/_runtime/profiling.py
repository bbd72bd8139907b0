"""Times the layers of an engine, as TensorRT has fused them."""

import collections
import dataclasses
import json
import re
import timeit
from collections.abc import Mapping, Sequence

import torch

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base.dtypes import torch_dtype
from trtcore._engines.layers import layer_name
from trtcore._engines.network import WRITTEN_FOR, Network, deserialize_structure
from trtcore._engines.plan import Plan
from trtcore._runtime.drivers.tensorrt import TensorRTDriver
from trtcore._spec.report import LayerTime, Operation, describe_place
from trtcore._spec.signature import FLAG, parsed, zeros

_RUNS = 5
# No GPU's clock is much faster.
_CYCLES_A_SECOND = 2.5e9


@dataclasses.dataclass(frozen=True)
class Kernel:
    """One of an engine's layers as TensorRT has fused them. `labels` names the network's layers in it."""

    name: str
    milliseconds: float
    labels: list[str]


def layer_times(packed: torch.Tensor, text: str, index: int, operations: Sequence[Operation]) -> list[LayerTime]:
    """The report's entries for the kernels of one engine. `index` is the engine's place in the report."""
    modules = _modules_by_layer(Plan.unpack(packed), [each for each in operations if each.engine == index])
    return [
        LayerTime(index, each.name, each.milliseconds, _modules_in(each.labels, modules))
        for each in timed_kernels(packed, text)
    ]


def timed_kernels(packed: torch.Tensor, text: str) -> list[Kernel]:
    """Times the kernels of one engine, on zeros of its first optimal shapes.

    A copy of the engine runs, so calls may go on meanwhile.
    """
    plan, signature = Plan.unpack(packed), parsed(text)
    if not len(plan.engine):
        return []
    with torch.cuda.device(signature.device):
        driver = TensorRTDriver.of(plan, signature)
        samples, sources = _measure(driver, signature)
    return [Kernel(name, min(times), _labels_in(sources.get(name, ""))) for name, times in samples.items()]


def hold_up_stream(seconds: float) -> None:
    """Keeps the current stream busy, so that the work enqueued meanwhile is timed without waiting for the host."""
    internals.spin_on_gpu(int(seconds * _CYCLES_A_SECOND))


def _measure(driver: TensorRTDriver, signature: _C.Signature) -> tuple[dict[str, list[float]], dict[str, str]]:
    """The milliseconds of each run of each fused layer, and each layer's metadata, both by the layer's name."""
    api, samples = driver.tensorrt.api, collections.defaultdict(list)

    class Profiler(api.IProfiler):  # type: ignore[name-defined]
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            samples[name].append(milliseconds)

    symbols, stream, profiler = signature.optimal[0], torch.cuda.Stream(), Profiler()
    with torch.cuda.stream(stream):
        context = driver.create_context(signature.profile_for(symbols), _C.Use.CAPTURED, stream.cuda_stream)
        scratch = torch.empty(context.scratch_bytes() + 1, dtype=torch.uint8, device="cuda")
        tensors = [zeros(each, symbols, "cuda") for each in (*signature.inputs, *signature.size_inputs)]
        # An empty tensor has no address of its own.
        inputs = [
            (each.name, list(x.shape), x.data_ptr() or scratch.data_ptr())
            for each, x in zip((*signature.inputs, *signature.size_inputs), tensors, strict=True)
            if each.bound
        ]
        if signature.padding:
            sizes = torch.tensor([symbols[each.name] for each in signature.symbols], dtype=torch.int32, device="cuda")
            inputs.append((_C.SIZES_NAME, list(sizes.shape), sizes.data_ptr()))
        results = [each for each in signature.outputs if each.bound]
        results += [FLAG] if signature.checks and not signature.gives_flag else []
        shapes = context.bind(inputs, [(each.name, [], 0) for each in results], scratch.data_ptr())
        outputs = []
        for each, shape in zip(results, shapes, strict=True):
            tensors.append(torch.empty(shape, dtype=torch_dtype(each.dtype), device="cuda"))
            outputs.append((each.name, shape, tensors[-1].data_ptr() or scratch.data_ptr()))
        context.bind(inputs, outputs, scratch.data_ptr())
        # The profiler's events make an enqueue slower.
        pause = 3 * min(timeit.repeat(lambda: context.enqueue(stream.cuda_stream), number=1, repeat=_RUNS))
        context.report_to(profiler)
        for _ in range(_RUNS):
            hold_up_stream(pause)
            context.enqueue(stream.cuda_stream)
        stream.synchronize()
    inspector = driver.engine.create_engine_inspector()
    layers = json.loads(inspector.get_engine_information(api.LayerInformationFormat.JSON))["Layers"]
    return samples, {each["Name"]: each.get("Metadata", "") for each in layers if isinstance(each, dict)}


def _modules_by_layer(plan: Plan, operations: Sequence[Operation]) -> dict[str, str]:
    """The model's module that each layer came from, by the layer's metadata. For ONNX that holds the node's name."""
    network = deserialize_structure(bytes(plan.network)) if plan.portable else None
    if not isinstance(network, Network):
        return {f"[ONNX Layer: {each.module}]": each.module for each in operations}
    modules = {describe_place(each.op, each.module, each.source): each.module for each in operations}
    named = {layer_name(layer, index): layer.origin for index, layer in enumerate(network.layers)}
    return {name: modules[origin] for name, origin in named.items() if origin in modules}


def _modules_in(labels: Sequence[str], modules: Mapping[str, str]) -> list[str]:
    return list(dict.fromkeys(modules[each] for each in labels if each in modules))


def _labels_in(metadata: str) -> list[str]:
    return [re.sub(f"{WRITTEN_FOR}.*", "]", each) for each in re.split("[\x1e\x1f]", metadata)]
