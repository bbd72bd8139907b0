"""Caches the kernels that TensorRT-RTX compiles, for later processes and for the same network with other weights."""

import functools
import json
from collections.abc import Hashable
from typing import Any

import torch

from trtcore._base.cache import Cache, digest_of
from trtcore._engines.network import deserialize_structure
from trtcore._engines.plan import Plan
from trtcore._engines.release import TensorRT

_MOST_REMEMBERED = 64


class _Compiled:
    """The kernels that this process has compiled for one network.

    They are kept longer than its engines, because compiling them again would leak host memory each time.
    """

    def __init__(self, tensorrt: TensorRT, device: torch.device) -> None:
        self._create_store = functools.partial(tensorrt.create_kernel_store, device)
        self.serialized = b""
        # The steps that may have compiled kernels, and how many of them `serialized` includes.
        self.occasions: set[Hashable] = set()
        self.occasions_kept = 0

    @functools.cached_property
    def store(self) -> Any:
        store = self._create_store()
        # TensorRT declines kernels from another driver version, and then compiles its own.
        if store is None or not self.serialized or not store.deserialize(self.serialized):
            self.serialized = b""
        return store

    @property
    def is_open(self) -> bool:
        return "store" in vars(self)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _compiled(name: str, tensorrt: TensorRT, device: torch.device) -> _Compiled:
    return _Compiled(tensorrt, device)


class Kernels:
    """The compiled kernels of one engine, which are read from the cache and written back to it.

    `purpose` keeps apart several sets for the same engine, such as "graphs" for CUDA graphs of changing shapes.
    """

    def __init__(self, tensorrt: TensorRT, plan: Plan, device: torch.device, cache: Cache, purpose: str = "") -> None:
        self._cache = cache
        source: tuple[Any, ...] = (plan.digest,)
        if plan.portable:
            source = deserialize_structure(bytes(plan.network)).structure(), json.dumps(plan.facts["settings"])
        self._member = digest_of(*source)
        # The engines that placement makes of one model share their kernels.
        self._family = plan.facts.get("family")
        source = (self._family,) if self._family else source
        self._name = f"{digest_of(*source, tensorrt.name, torch.cuda.get_device_name(device), purpose).hex()}.kernels"
        self._compiled = _compiled(self._name, tensorrt, device)
        self._written = bytes(cache.read(self._name) or b"")
        self.start_from(self._written)

    @property
    def store(self) -> Any:
        """TensorRT's runtime cache, or None. It must outlive the contexts that use it."""
        store = self._compiled.store
        if not self.serialized:
            self._written = b""
        return store

    @property
    def serialized(self) -> bytes:
        """The kernels as bytes, as they were at the last `keep`."""
        return self._compiled.serialized

    def start_from(self, serialized: bytes) -> None:
        """Preloads serialised kernels, unless the runtime cache is already in use or has a larger set."""
        if not self._compiled.is_open:
            self._compiled.serialized = max(self.serialized, serialized, key=len)

    def current(self) -> bytes:
        """The kernels as bytes, with all that have been compiled since the last `keep`."""
        self.keep(is_last=True)
        return self.serialized

    def change_to(self, store: Any) -> None:
        """Gives later contexts another runtime cache, which holds all the kernels of `current` and more."""
        self._compiled.store = store

    def note(self, occasion: Hashable) -> None:
        """Records that a step may have compiled kernels. Repeating a step with the same `occasion` compiles none."""
        self._compiled.occasions.add((self._member, occasion))

    def keep(self, is_last: bool = False) -> None:
        """Writes the kernels to the cache if there are new ones. A family's many engines do so only now and then."""
        compiled = self._compiled
        # TensorRT-RTX 1.6.1 leaks a copy of the runtime cache each time that it serialises it.
        if (occasions := len(compiled.occasions)) > compiled.occasions_kept * (
            2 if self._family and not is_last else 1
        ):
            compiled.occasions_kept = occasions
            if self.store is not None and (current := self.store.serialize()) is not None:
                compiled.serialized = bytes(current)
        if len(self.serialized) > len(self._written):
            self._written = self.serialized
            self._cache.write(self._name, self._written)
