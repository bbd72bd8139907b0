"""Has TensorRT-RTX compile the kernels of a family's many small engines at once, before any of them is loaded.

It compiles the products and convolutions of one engine side by side, but takes engines in turn, whichever threads load
them. So one more engine is built, which holds all their networks, and is loaded only to fill the family's store.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.pool import ThreadPool

import torch

from trtcore._base import _C
from trtcore._base.cache import choose_cache
from trtcore._base.errors import BuildError, LoadError, restoring
from trtcore._base.progress import log
from trtcore._compiler.settings import Settings
from trtcore._engines.joining import side_by_side
from trtcore._engines.network import Network
from trtcore._runtime.drivers.tensorrt import TensorRTDriver
from trtcore._spec.signature import built_with, located


@contextlib.contextmanager
def priming(settings: Settings, networks: Iterable[Network]) -> Iterator[None]:
    """Compiles the networks' kernels in the background, if the settings ask for it, while a block builds them."""
    if not _is_wanted(settings) or len(unlike := _unlike(networks)) < 2:
        yield
        return
    with contextlib.closing(ThreadPool(1)) as pool:
        primed = pool.apply_async(_prime, [settings, unlike])
        try:
            yield
        finally:
            primed.get()


def _is_wanted(settings: Settings) -> bool:
    builder = settings.builder
    has_kernels_to_compile = builder.tensorrt.is_rtx and builder.location.executor == "tensorrt"
    # With a limit on the size of engines, one that holds them all could take very long to build.
    return settings.primes and has_kernels_to_compile and settings.options.engine_operators is None


def _unlike(networks: Iterable[Network]) -> list[Network]:
    """Returns one network of each structure, of those that have fixed shapes and something to compute."""
    fixed = (each for each in networks if each.outputs and all(x.smallest == x.largest for x in each.inputs))
    return list({each.structure(): each for each in fixed}.values())


def _prime(settings: Settings, networks: Sequence[Network]) -> None:
    builder = settings.builder
    signature = located(built_with(_C.Signature([], []), settings.options), builder.location)
    try:
        with restoring(), torch.cuda.device(builder.location.device):
            plan = builder.uncached().plan(side_by_side(networks))
            choose_cache(plan.digest, builder.cache)
            driver = TensorRTDriver.of(plan, signature)
            driver.create_context(0, _C.use_for(signature, 0), 0)
    except (BuildError, LoadError, torch.OutOfMemoryError) as error:
        log.info("Each engine compiles its own kernels: %s", error)
