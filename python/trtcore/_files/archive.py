"""Reads and writes the container of a saved file: a zip of a manifest and numbered blobs, ending in a SHA-256."""

import contextlib
import hashlib
import json
import os
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from trtcore._base.atomic import replacing
from trtcore._base.errors import LoadError

_VERSION = 1
_MANIFEST = "manifest.json"
_FORMAT = "trtcore"
# The checksum is the zip's comment, in hexadecimal.
_CHECKSUM_BYTES = 64
_CHUNK_BYTES = 1 << 20


def _allowance(stored: int) -> int:
    """Returns the most bytes that a file of this size may expand to, through reused blobs and decompression."""
    return 64 * stored + (64 << 20)


def _size_of(pieces: Sequence[Any]) -> int:
    return sum(memoryview(each).nbytes for each in pieces)


class Writer:
    """Collects blobs, and writes them with a manifest as one archive."""

    def __init__(self) -> None:
        self._blobs: list[Any] = []
        self._numbers: dict[bytes, int] = {}
        self._stored = self._expanded = 0

    def add(self, *pieces: Any) -> int:
        """Adds the pieces as one blob, without copying them, and returns its number.

        Equal blobs are stored once, within the reader's limit on expansion.
        """
        hashing = hashlib.sha256()
        for piece in pieces:
            hashing.update(piece)
        digest, size = hashing.digest(), _size_of(pieces)
        if digest not in self._numbers or not self.expand(size):
            self._numbers[digest] = len(self._blobs)
            self._blobs.append(pieces)
            self._stored += size
            self._expanded += size
        return self._numbers[digest]

    def expand(self, size: int) -> bool:
        """Counts bytes that a reader will create and the file does not hold. Returns False if it would refuse them."""
        allowed = self._expanded + size <= _allowance(self._stored)
        self._expanded += size * allowed
        return allowed

    def write(self, path: str | os.PathLike[str], manifest: dict[str, Any]) -> None:
        text = json.dumps({"format": _FORMAT, "version": _VERSION} | manifest, separators=(",", ":"), allow_nan=False)
        members = {_MANIFEST: [text.encode()]} | {f"blobs/{number}": data for number, data in enumerate(self._blobs)}
        with replacing(path) as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.comment = bytes(_CHECKSUM_BYTES)
                for name, pieces in members.items():
                    (info := zipfile.ZipInfo(name)).file_size = _size_of(pieces)
                    with archive.open(info, "w") as member:
                        member.writelines(pieces)
            file.write(_checksum(file))


class Reader:
    """Reads an archive's manifest and blobs, and limits how far they may expand in memory."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self._archive = archive
        self._size = size
        self._left = _allowance(size)
        self._blobs: dict[int, bytes] = {}
        if _MANIFEST not in archive.namelist():
            raise LoadError(_foreign(archive.namelist()))
        self.manifest: dict[str, Any] = json.loads(self._read(_MANIFEST))
        if not isinstance(self.manifest, dict) or self.manifest.get("format") != _FORMAT:
            raise LoadError(_foreign([]))
        if self.manifest["version"] > _VERSION:
            raise LoadError(
                f"it has format version {self.manifest['version']}, which is newer than the version {_VERSION} "
                "that this release reads; upgrade trtcore"
            )

    def blob(self, number: int) -> bytes:
        if number not in self._blobs:
            self._blobs[number] = self._read(f"blobs/{number}")
        self.expand(len(self._blobs[number]))
        return self._blobs[number]

    def expand(self, size: int) -> None:
        """Counts bytes that loading creates, and raises LoadError once they exceed the limit."""
        self._left -= size
        if self._left < 0:
            raise LoadError(f"it is malformed: its {self._size} bytes would expand past {_allowance(self._size)}")

    def _read(self, name: str) -> bytes:
        member = self._archive.getinfo(name)
        # This stops a header from asking for more memory than the size of the file.
        if member.compress_type != zipfile.ZIP_STORED or max(member.file_size, member.compress_size) > self._size:
            raise LoadError(f"it is damaged or was repacked: '{name}' is compressed, or larger than the file")
        return self._archive.read(member)


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Reader]:
    """Opens an archive, verifies its checksum, and yields a reader for it."""
    with open(path, "rb") as file:
        start = file.read(2)
        try:
            reader = Reader(zipfile.ZipFile(file), os.fstat(file.fileno()).st_size)
        except LoadError:
            raise
        except Exception as error:  # zipfile and json raise many kinds for bad bytes
            if start == b"PK":
                raise LoadError(f"it is truncated or damaged ({error})") from None
            raise LoadError(_foreign([]) if start else "it is empty") from None
        if _checksum(file) != file.read():
            raise LoadError("it is damaged or was altered: its checksum does not match")
        yield reader


def _checksum(file: BinaryIO) -> bytes:
    """Returns the checksum of the file up to the stored checksum at its end, and leaves the position there."""
    left = file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
    file.seek(0)
    digest = hashlib.sha256()
    while chunk := file.read(min(left, _CHUNK_BYTES)):
        digest.update(chunk)
        left -= len(chunk)
    return digest.hexdigest().encode()


def _foreign(names: list[str]) -> str:
    marks = {"constants.pkl": "torch.jit.load", "archive_format": "torch.export.load", "data.pkl": "torch.load"}
    present = {name.partition("/")[2] for name in names}
    loader = next((f"; it is one for {loader}" for mark, loader in marks.items() if mark in present), "")
    return f"it is not a file from trtcore.save{loader}"
