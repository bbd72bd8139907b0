"""Keeps the kernels that TensorRT-RTX compiles, for the next process and for the same network with other weights."""

import json
import weakref
from typing import Any

import torch

from trtcore._build.plan import Plan
from trtcore._files.cache import Cache, digest_of
from trtcore._tensorrt import TensorRT

_loaded = weakref.WeakValueDictionary[str, "Kernels"]()


class Kernels:
    """`store` is TensorRT's runtime cache, or None. It must outlive the contexts that use it."""

    def __init__(self, tensorrt: TensorRT, engine: Any, plan: Plan, device: torch.device, cache: Cache) -> None:
        self._cache = cache
        source = (plan.network, json.dumps(plan.facts["settings"])) if plan.portable else (plan.digest,)
        self._name = f"{digest_of(*source, tensorrt.name, torch.cuda.get_device_name(device)).hex()}.kernels"
        self.store, self._owner = tensorrt.create_kernel_store(engine)
        written, twin = bytes(cache.read(self._name) or b""), _loaded.get(self._name)
        self._kept: bytes = max(written, twin._kept if twin else b"", key=len)
        # TensorRT declines kernels from another driver version, and then compiles its own.
        if self.store is None or not self._kept or not self.store.deserialize(self._kept):
            self._kept = written = b""
        self._written_bytes = len(written)
        _loaded[self._name] = self

    def __del__(self) -> None:
        self.store = None
        self._owner = None

    def keep(self) -> None:
        """Writes the kernels if there are new ones."""
        serialized = None if self.store is None else self.store.serialize()
        if serialized is not None and serialized.nbytes > self._written_bytes:
            self._kept = bytes(serialized)
            self._cache.write(self._name, self._kept)
            self._written_bytes = serialized.nbytes
