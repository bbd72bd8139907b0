"""The program of a process that loads engines only to have TensorRT-RTX compile their kernels.

It runs as a script and imports neither trtcore nor PyTorch, so that it starts in a fraction of a second.
`kernel_workers.py` has the other end of its connection.
"""

import importlib
import pickle
import sys
from multiprocessing.connection import Connection
from typing import Any


def _load(api: Any, engine: Any, store: Any) -> None:
    config = engine.create_runtime_config()
    config.set_execution_context_allocation_strategy(api.ExecutionContextAllocationStrategy.USER_MANAGED)
    config.dynamic_shapes_kernel_specialization_strategy = api.DynamicShapesKernelSpecializationStrategy.EAGER
    config.set_runtime_cache(store)
    # A failure can corrupt the heap, so no kernels are given out after one.
    if engine.create_execution_context(config) is None:
        sys.exit("TensorRT made no context")


def _serve(connection: Connection) -> None:
    """Works in rounds. Each brings the kernels so far, engines one by one, and an empty message that asks for all."""
    sys.path[:], module, empty_plan = pickle.load(sys.stdin.buffer)
    api = importlib.import_module(module)
    logger = api.Logger(api.Logger.INTERNAL_ERROR)
    runtime = api.Runtime(logger)
    empty = runtime.deserialize_cuda_engine(empty_plan)
    store_maker = empty.create_runtime_config()
    # This starts CUDA and the compiler before there is any work.
    _load(api, empty, store_maker.create_runtime_cache())
    while True:
        store = store_maker.create_runtime_cache()
        store.deserialize(connection.recv_bytes())
        while plan := connection.recv_bytes():
            # The engine must outlive its configuration.
            _load(api, engine := runtime.deserialize_cuda_engine(plan), store)
            del engine
            connection.send_bytes(b"")
        connection.send_bytes(bytes(store.serialize()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
