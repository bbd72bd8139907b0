"""Keeps the kernels that TensorRT-RTX compiles for an engine, so that the next process does not compile them."""

from typing import Any

import torch

from trtcore._files.cache import Cache, digest_of
from trtcore._tensorrt import TensorRT


class Kernels:
    """`store` is TensorRT's runtime cache, or None. It must outlive the contexts that use it."""

    def __init__(self, tensorrt: TensorRT, engine: Any, digest: bytes, device: torch.device, cache: Cache) -> None:
        self._cache = cache
        self._name = f"{digest_of(digest, tensorrt.name, torch.cuda.get_device_name(device)).hex()}.kernels"
        self.store: Any = None
        self._owner: Any = None
        if cache.folder is not None:
            self.store, self._owner = tensorrt.create_kernel_store(engine)
        self._kept_bytes = 0
        # TensorRT declines kernels from another driver version, and then compiles its own.
        if self.store is not None and (kept := cache.read(self._name)) and self.store.deserialize(bytes(kept)):
            self._kept_bytes = len(kept)

    def __del__(self) -> None:
        self.store = None
        self._owner = None

    def keep(self) -> None:
        """Writes the kernels if there are new ones."""
        serialized = None if self.store is None else self.store.serialize()
        if serialized is not None and serialized.nbytes > self._kept_bytes:
            self._cache.write(self._name, bytes(serialized))
            self._kept_bytes = serialized.nbytes
