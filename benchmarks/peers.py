"""The runtimes that the benchmarks compare. Each function takes a model and its inputs, and returns a call."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import harness

Call = Callable[[], torch.Tensor]
Inputs = tuple[torch.Tensor, ...]


def _replayed(work: Call) -> Call:
    """Returns a call that replays `work` as a raw CUDA graph, with no checks, no copies and a fixed output buffer."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            work()
    with torch.cuda.graph(graph, stream=stream):
        output = work()

    def call(keep_alive: Call = work) -> torch.Tensor:
        graph.replay()
        return output

    return call


def eager(model: torch.nn.Module, inputs: Inputs) -> Call:
    return functools.partial(model, *inputs)


def eager_graph(model: torch.nn.Module, inputs: Inputs) -> Call:
    return _replayed(eager(model, inputs))


def inductor(model: torch.nn.Module, inputs: Inputs) -> Call:
    return functools.partial(torch.compile(model, mode="reduce-overhead"), *inputs)


def inductor_autotuned(model: torch.nn.Module, inputs: Inputs) -> Call:
    import torch._inductor.config
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    # Otherwise this process takes another assembler than its workers, and compiles each of their kernels again.
    _set_triton_ptxas_path()
    torch._inductor.config.freezing = True
    benchmark = benchmarker.benchmark_gpu

    def alone(kernel: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        kernel()  # its first run may compile it, which others need not wait for
        with harness.timing_alone():
            return benchmark(kernel, *args, **kwargs)

    benchmarker.benchmark_gpu = alone
    return functools.partial(torch.compile(model, mode="max-autotune"), *inputs)


def _torch_tensorrt_module(model: torch.nn.Module, inputs: Inputs) -> Any:
    import torch_tensorrt

    return torch_tensorrt.dynamo.compile(torch.export.export(model, inputs), list(inputs), min_block_size=1)


def torch_trt(model: torch.nn.Module, inputs: Inputs) -> Call:
    return functools.partial(_torch_tensorrt_module(model, inputs), *inputs)


def torch_trt_graph(model: torch.nn.Module, inputs: Inputs) -> Call:
    import torch_tensorrt

    module = _torch_tensorrt_module(model, inputs)
    scope = torch_tensorrt.runtime.runtime_config(module, cuda_graph_strategy="whole_graph_capture")
    scope.__enter__()  # for the rest of this process
    return lambda keep_alive=scope: module(*inputs)


def bare_engine(model: torch.nn.Module, inputs: Inputs) -> Call:
    """Builds an engine with torch.onnx.export and TensorRT's parser, and returns a raw CUDA graph replay of it."""
    import tensorrt_rtx as trt

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    parser = trt.OnnxParser(network, logger)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        torch.onnx.export(model, inputs, path, verbose=False)
        if not parser.parse_from_file(path):
            raise RuntimeError(str(parser.get_error(0)))
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
    settings = engine.create_runtime_config()
    settings.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    context = engine.create_execution_context(settings)
    scratch = torch.empty(engine.device_memory_size_v2 + 256, dtype=torch.uint8, device="cuda")
    context.set_device_memory(scratch.data_ptr(), scratch.numel())
    output = torch.empty_like(model(*inputs), memory_format=torch.contiguous_format)
    for index, tensor in enumerate((*inputs, output)):
        context.set_tensor_address(engine.get_tensor_name(index), tensor.data_ptr())

    def enqueue(keep_alive: Any = (logger, runtime, engine, settings, scratch, inputs)) -> torch.Tensor:
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT did not run the engine")
        return output

    return _replayed(enqueue)


def ours(model: torch.nn.Module, inputs: Inputs, **options: Any) -> Call:
    import trtcore

    harness.make_trtcore_time_alone()
    return functools.partial(trtcore.compile(model, inputs, **options), *inputs)


def ours_from_onnx(model: torch.nn.Module, inputs: Inputs) -> Call:
    """Compiles what torch.onnx.export writes for the model."""
    return ours(torch.onnx.export(model, inputs, verbose=False).model_proto, inputs)


PEERS: dict[str, Callable[[torch.nn.Module, Inputs], Call]] = {
    "eager": eager,
    "eager-graph": eager_graph,
    "inductor": inductor,
    "inductor-autotuned": inductor_autotuned,
    "torch-trt": torch_trt,
    "torch-trt-graph": torch_trt_graph,
    "bare-engine": bare_engine,
    "trtcore": ours,
    "trtcore-onnx": ours_from_onnx,
    "trtcore-whole": functools.partial(ours, fallback=False),
}
