"""Reads and writes tensors as NumPy's .npy and .npz files, and reads trtexec's raw files."""

import io
import math
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from trtcore._base.atomic import replacing
from trtcore._base.dtypes import dtype_name
from trtcore._base.errors import InputError
from trtcore._base.kinds import require_readable


def read(words: Sequence[str], names: Sequence[str]) -> dict[str, torch.Tensor]:
    """Reads the input files on the command line, and returns their tensors by the names of the model's inputs.

    Each word is a path, or NAME=path. Arrays without a name go to the remaining inputs, in order.
    """
    named: dict[str, torch.Tensor] = {}
    unnamed = []
    for word in words:
        label, path = split(word)
        for key, tensor in _tensors(path).items():
            # np.savez names its positional arguments arr_0, arr_1 and so on.
            name = label or (None if key is None or (key.startswith("arr_") and key not in names) else key)
            if name is None:
                unnamed.append(tensor)
            elif name not in names:
                raise InputError(f"'{word}': the model has no input '{name}'; its inputs are {', '.join(names)}")
            elif named.setdefault(name, tensor) is not tensor:
                raise InputError(f"'{word}': the input '{name}' is given twice")
    free = [name for name in names if name not in named]
    if len(unnamed) > len(free):
        raise InputError(f"there are {len(named) + len(unnamed)} arrays, but the model's inputs are {', '.join(names)}")
    return named | dict(zip(free, unnamed, strict=False))


def split(word: str) -> tuple[str | None, str]:
    """Splits NAME=path into the name and the path. The name is None for a bare path."""
    name, _, path = word.partition("=")
    return (None, word) if "=" not in word or os.path.exists(word) else (name, path)


def _tensors(path: str) -> dict[str | None, torch.Tensor]:
    require_readable(path, "input file")
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {None: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        return {key: torch.from_numpy(each.astype(each.dtype.newbyteorder("="))) for key, each in arrays.items()}
    except (ValueError, TypeError, EOFError, AttributeError, zipfile.BadZipFile) as error:
        cause = "" if "pickle" in str(error) else f": {error}"
        raise InputError(f"'{path}' is not a whole .npy or .npz file of numbers{cause}") from None


def raw_files(pairs: Sequence[tuple[str, str]], names: Sequence[str]) -> dict[str, str]:
    """Returns the paths in --loadInputs by the names of the model's inputs."""
    paths: dict[str, str] = {}
    for name, path in pairs:
        if name not in names:
            raise InputError(f"--loadInputs: the model has no input '{name}'; its inputs are {', '.join(names)}")
        if paths.setdefault(name, path) != path:
            raise InputError(f"--loadInputs: the input '{name}' is given twice")
    return paths


def read_raw(path: str, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """Reads a file that holds nothing but a tensor's elements, as NumPy's `tofile` writes it."""
    require_readable(path, "input file")
    data, needed = bytearray(Path(path).read_bytes()), math.prod(shape) * dtype.itemsize
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        raise InputError(f"'{path}' is an .npy file, and --loadInputs takes raw ones; pass it with --inputs")
    if len(data) != needed:
        raise InputError(f"'{path}' has {len(data)} bytes, but {dtype_name(dtype)}{list(shape)} takes {needed}")
    return torch.frombuffer(data, dtype=dtype).reshape(tuple(shape))


def write(path: str, tensors: Mapping[str, torch.Tensor]) -> None:
    """Writes tensors to an .npy or .npz file. NumPy has no bfloat16 or float8, so those become float32."""
    arrays = {name: _array(tensor) for name, tensor in tensors.items()}
    is_archive = path.lower().endswith(".npz")
    if not is_archive and len(arrays) != 1:
        raise InputError(f"'{path}' can hold one array, but the model gives {len(arrays)}; name an .npz file")
    with replacing(path) as file:
        if not is_archive:
            # Given a real file, NumPy does not notice that its last write failed.
            np.save(held := io.BytesIO(), next(iter(arrays.values())))
            file.write(held.getbuffer())
            return
        # np.savez takes the names as keywords, where they could clash with its own parameters.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def lacks(dtype: torch.dtype) -> bool:
    """Says whether this is a float dtype that NumPy does not have."""
    return dtype.is_floating_point and dtype not in (torch.float16, torch.float32, torch.float64)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if lacks(tensor.dtype) else tensor).numpy(force=True)
