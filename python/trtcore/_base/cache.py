"""The cache: a folder of engines, kernels, probes and timings, limited in size and shared by processes."""

import contextlib
import dataclasses
import hashlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from trtcore._base.atomic import replacing
from trtcore._base.errors import InputError, warn
from trtcore._base.progress import log

CacheOption = bool | str | os.PathLike[str]

_DEFAULT_BYTES = 10 << 30
_DIGEST_BYTES = 32
# The user may keep other files in the folder, so only files with these names are ever removed.
_ENTRY = re.compile(r"[0-9a-f]{64}\.(engine|kernels|probe|timing|tuning)")
_PARTIAL = re.compile(r"\.trtcore-[0-9a-f]{16}\.partial")
_ABANDONED_SECONDS = 3600


def digest_of(*parts: Any) -> bytes:
    """Returns the SHA-256 of some strings and buffers, each prefixed with its length."""
    digest = hashlib.sha256()
    for part in parts:
        view = memoryview(part.encode() if isinstance(part, str) else part)
        digest.update(view.nbytes.to_bytes(8, "little"))
        digest.update(view)
    return digest.digest()


@dataclasses.dataclass
class Cache:
    """A cache folder and its size limit.

    With no folder, nothing is stored. If the folder cannot be written, the cache warns and turns itself off.
    """

    folder: Path | None
    most_bytes: int = 0

    @classmethod
    def of(cls, option: CacheOption) -> "Cache":
        """Returns the cache that the option `cache` and the environment variables ask for."""
        if not isinstance(option, bool | str | os.PathLike) or option == "":
            raise InputError(f"cache must be True, False or a folder, not {option!r}")
        bound = os.environ.get("TRTCORE_CACHE_BYTES") or str(_DEFAULT_BYTES)
        if not bound.isdecimal():
            raise InputError(f"TRTCORE_CACHE_BYTES must be a whole number of bytes, not {bound!r}")
        if option is False or int(bound) == 0:
            return cls(None)
        if option is True:
            option = os.environ.get("TRTCORE_CACHE_DIR") or platformdirs.user_cache_dir("trtcore")
        return cls(Path(option).expanduser().absolute(), int(bound))

    def fetch(self, name: str, make: Callable[[], Any]) -> Any:
        """Returns an entry's bytes, and calls `make` to create them if the entry is missing.

        If several processes want the same missing entry, one makes it while the others wait.
        """
        if (found := self.read(name)) is not None:
            return found
        with contextlib.ExitStack() as held:
            with self._tolerating():
                if self.folder is not None:
                    # A lock file cannot be removed safely, so entries share a fixed number of them.
                    (self.folder / "locks").mkdir(parents=True, exist_ok=True)
                    held.enter_context(filelock.FileLock(self.folder / "locks" / name[:2]))
            if (found := self.read(name)) is None:
                self.write(name, found := make())
            return found

    def read(self, name: str) -> memoryview | None:
        """Returns an entry's bytes, or None if the entry is missing or damaged."""
        if self.folder is None:
            return None
        try:
            entry = memoryview((self.folder / name).read_bytes())
        except OSError:
            return None
        if entry[:_DIGEST_BYTES] != digest_of(name, entry[_DIGEST_BYTES:]):
            log.info("The cache entry %s is damaged, and is made again", self.folder / name)
            return None
        log.info("Found %s in the cache", name)
        with contextlib.suppress(OSError):
            os.utime(self.folder / name)
        return entry[_DIGEST_BYTES:]

    def write(self, name: str, data: Any) -> None:
        size = _DIGEST_BYTES + memoryview(data).nbytes
        if self.folder is None or size > self.most_bytes:
            return
        with self._tolerating():
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / name, durable=False) as file:
                file.write(digest_of(name, data))
                file.write(data)
            _trim(self.folder, self.most_bytes)

    @contextlib.contextmanager
    def _tolerating(self) -> Any:
        try:
            yield
        except OSError as error:
            folder, self.folder = self.folder, None
            warn(f"the cache in '{folder}' is not used: {error.strerror}. Pass cache=False or another folder.")


def _trim(folder: Path, most_bytes: int) -> None:
    """Removes the least recently used entries until the rest fit, and the files that killed writers left."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if _ENTRY.fullmatch(path.name):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif _PARTIAL.fullmatch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > most_bytes:
            path.unlink(missing_ok=True)


# The operator that runs a plan gets no options, so the cache that was chosen for each plan is kept here by its digest.
_by_plan: dict[bytes, Cache] = {}


def choose_cache(digest: bytes, cache: Cache) -> None:
    """Records which cache the plan with this digest uses for its kernels and probes."""
    _by_plan[digest] = cache


def chosen_cache(digest: bytes) -> Cache:
    return _by_plan.get(digest) or Cache.of(True)
