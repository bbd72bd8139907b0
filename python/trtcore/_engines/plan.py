"""Packs an engine and its network into a plan: the uint8 tensor that the operator runs."""

import dataclasses
import functools
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trtcore._base import _C
from trtcore._base.cache import Cache, choose_cache, digest_of
from trtcore._base.errors import BuildError, LoadError
from trtcore._base.version import __version__
from trtcore._engines.building import BuildSettings, build_engine
from trtcore._engines.network import Network, OnnxNetwork, deserialize
from trtcore._engines.packed_weights import parts_of
from trtcore._engines.release import TensorRT
from trtcore._engines.tensorrt import find

# Values of the fact "check", which says whether an engine is checked against its probe when TensorRT first loads it. An
# engine without that fact is checked only after it has been rebuilt.
DUE, NEVER = "due", "never"


@dataclasses.dataclass(frozen=True)
class Plan:
    """The container for one engine, with its network and weights.

    Each section is a buffer, and `about` holds `facts` as JSON. `network` and `weights` are empty in a plan that is not
    portable, whose engine cannot be rebuilt.
    """

    digest: bytes
    about: Any
    engine: Any
    network: Any
    weights: Any
    # The buffer of the whole plan, if the sections are already views of one.
    packed: Any = None

    @classmethod
    def of(cls, *sections: Any) -> "Plan":
        return cls(digest_of(*sections), *sections)

    @classmethod
    def unpack(cls, tensor: torch.Tensor) -> "Plan":
        digest, sections = _C.unpack_plan(tensor.cpu().numpy())
        return cls(digest, *sections)

    @classmethod
    def blank(cls, digest: bytes, lengths: Sequence[int]) -> "Plan":
        """Returns a plan with unfilled sections of these lengths, which take no memory until they are written."""
        header = np.frombuffer(_C.plan_header(digest, lengths), np.uint8)
        packed = np.empty(header.size + sum(lengths), np.uint8)
        packed[: header.size] = header
        return dataclasses.replace(cls.unpack(torch.from_numpy(packed)), packed=packed)

    def pack(self, cache: Cache) -> torch.Tensor:
        """Returns the plan as one uint8 tensor, and records `cache` as the place for the engine's compiled kernels."""
        choose_cache(self.digest, cache)
        if self.packed is not None:
            return torch.from_numpy(self.packed)
        sections = [np.frombuffer(each, np.uint8) for each in (self.about, self.engine, self.network, self.weights)]
        header = _C.plan_header(self.digest, [each.size for each in sections])
        return torch.from_numpy(np.concatenate([np.frombuffer(header, np.uint8), *sections]))

    @property
    def facts(self) -> dict[str, Any]:
        """The description of the build: its TensorRT release, GPU and settings, and any probe."""
        return json.loads(bytes(self.about))

    def with_facts(self, **more: Any) -> "Plan":
        return dataclasses.replace(self, about=_extended(self.about, more), packed=None)

    @property
    def portable(self) -> bool:
        """Whether the plan holds its network, from which the engine can be rebuilt."""
        return len(self.network) > 0

    @property
    def host(self) -> bool:
        """Whether the plan holds a network for ONNX Runtime instead of an engine."""
        return self.facts["builder"] is None

    def choose_tensorrt(self, device: torch.device) -> TensorRT:
        """Returns the TensorRT for this plan on a device: the one that built it, unless the engine must be rebuilt."""
        builder = find(device, built_by=self.facts["builder"])
        return find(device) if self.portable and self.mismatch(builder, device) else builder

    def mismatch(self, tensorrt: TensorRT, device: torch.device) -> str | None:
        """Returns the reason why the engine does not suit this TensorRT and device, or None if it does."""
        facts = self.facts
        if self.host:
            return None
        if facts["builder"] != tensorrt.name:
            return f"was built by {facts['builder']}, and this is {tensorrt.name}"
        # Nothing says what a plain plan was built for, so TensorRT decides.
        if "settings" in facts and not tensorrt.suits(device, facts["settings"]["target"], facts["gpu"]):
            return f"was built for another GPU than {torch.cuda.get_device_name(device)}"
        return None

    def rebuilt(self, tensorrt: TensorRT, device: torch.device, cache: Cache, announce: Callable[[], None]) -> "Plan":
        """Returns the plan with an engine for this machine. `announce` is called first if the cache has none."""
        settings = BuildSettings(**self.facts["settings"])
        if device.type == "cuda" or not tensorrt.is_rtx:
            settings = dataclasses.replace(settings, target=tensorrt.default_target(device))
        settings = dataclasses.replace(settings, for_current_gpu=False)
        about = describe_build(tensorrt, settings, device)

        def build() -> Any:
            announce()
            network = deserialize(bytes(self.network), bytes(self.weights))
            try:
                return _engine(tensorrt, network, settings, device, cache)
            except BuildError as error:
                raise LoadError(f"the engine cannot be built again here, so compile the model again: {error}") from None

        engine = cache.fetch(_entry_name(about, self.digest), build)
        check = {"check": DUE} | {key: value for key, value in self.facts.items() if key in ("check", "probe")}
        return Plan.of(_extended(about, check), engine, self.network, self.weights)


def make_plan(
    tensorrt: TensorRT,
    network: Network | OnnxNetwork,
    settings: BuildSettings,
    device: torch.device,
    cache: Cache,
    facts: Mapping[str, Any] | None = None,
) -> Plan:
    """Builds the network's engine, or takes it from the cache, and returns its plan.

    `facts` are stored in the plan. They must have no effect on the engine, since they are not in the cache's key.
    """
    about = describe_build(tensorrt, settings, device)
    build = functools.partial(_engine, tensorrt, network, settings, device, cache)
    weights_digest = functools.cache(lambda: digest_of(*parts_of(network.weights)))

    def engine() -> Any:
        if cache.folder is not None:
            return cache.fetch(_entry_name(about, network.structure(), weights_digest()), build)
        # A plain thread, because a ThreadPoolExecutor refuses work once the main thread has returned.
        (hashing := threading.Thread(target=weights_digest)).start()
        built = build()
        hashing.join()
        return built

    return plan_of(_extended(about, facts or {}), engine, network, weights_digest)


def plan_of(
    about: bytes,
    make_engine: Callable[[], Any],
    network: Network | OnnxNetwork,
    weights_digest: Callable[[], bytes] | None = None,
) -> Plan:
    """Assembles a plan from a network and the engine that `make_engine` returns.

    The engine's first copy is freed before the weights are copied, so that at most twice their size is in use.
    """
    engine, description, weights = make_engine(), network.description(), parts_of(network.weights)
    digest = weights_digest() if weights_digest else digest_of(*weights)
    lengths = [len(about), len(engine), len(description), sum(map(len, weights))]
    # These parts determine the engine, so the digest leaves its bytes out, as the cache's key does.
    plan = Plan.blank(digest_of(__version__, about, description, digest), lengths)
    plan.about[:], plan.engine[:], plan.network[:] = (np.frombuffer(x, np.uint8) for x in (about, engine, description))
    del engine
    np.concatenate(weights, out=plan.weights)
    return plan


def _engine(
    tensorrt: TensorRT, network: Network | OnnxNetwork, settings: BuildSettings, device: torch.device, cache: Cache
) -> Any:
    # A network whose results are all empty has nothing to compute.
    return build_engine(tensorrt, network, settings, device, cache) if network.outputs else b""


def describe_build(tensorrt: TensorRT, settings: BuildSettings, device: torch.device, **more: Any) -> bytes:
    """Returns the `about` section for a plan that is built with these settings, with `more` as further facts."""
    gpu = tensorrt.tied_gpu(device, settings.for_current_gpu)
    facts = {"builder": tensorrt.name, "gpu": gpu, "settings": dataclasses.asdict(settings)}
    return json.dumps(facts | more).encode()


def _extended(about: Any, more: Mapping[str, Any]) -> bytes:
    return json.dumps({**json.loads(bytes(about)), **more}).encode()


def _entry_name(*parts: Sequence[int]) -> str:
    return f"{digest_of(__version__, *parts).hex()}.engine"
