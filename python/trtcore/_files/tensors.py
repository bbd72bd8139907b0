"""Stores dense and sparse tensors as blobs of an archive."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from trtcore._base.dtypes import raw_bytes
from trtcore._base.errors import UnsupportedError
from trtcore._files.archive import Reader, Writer
from trtcore._runtime.encoding.values import decode, encode


def write_tensor(writer: Writer, tensor: torch.Tensor) -> dict[str, Any]:
    if tensor.is_quantized:
        raise UnsupportedError("the model holds a quantized tensor, which has no form in a file")
    entry = {"dtype": encode(tensor.dtype), "shape": list(tensor.shape)}
    if tensor.layout == torch.strided:
        return entry | {"data": writer.add(raw_bytes(tensor))}
    sparse = tensor.to_sparse_coo().coalesce()
    parts = {"indices": write_tensor(writer, sparse.indices()), "values": write_tensor(writer, sparse.values())}
    if not writer.expand(_unpacked_bytes(tensor.layout, tensor.shape, sparse.values().numel(), _block_of(tensor))):
        raise UnsupportedError("the model holds a sparse tensor that is too empty for its layout; use .to_sparse_coo()")
    return entry | parts | {"layout": encode(tensor.layout), "block": _block_of(tensor)}


def _block_of(tensor: torch.Tensor) -> Sequence[int] | None:
    return tensor.values().shape[1:3] if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc) else None


def _unpacked_bytes(layout: torch.layout, shape: Sequence[int], count: int, block: Sequence[int] | None) -> int:
    """Estimates the bytes that a compressed sparse layout adds to `count` values.

    It needs an offset for each row, and the zeros that fill each block.
    """
    if layout == torch.sparse_coo:
        return 0
    return 8 * (max(shape) + min(count * math.prod(block or [0]), math.prod(shape)))


def read_tensor(reader: Reader, entry: dict[str, Any]) -> torch.Tensor:
    if "layout" in entry:
        indices, values = read_tensor(reader, entry["indices"]), read_tensor(reader, entry["values"])
        sparse = torch.sparse_coo_tensor(indices, values, entry["shape"], check_invariants=True).coalesce()
        layout, block = decode(entry["layout"]), entry["block"]
        reader.expand(abs(_unpacked_bytes(layout, sparse.shape, values.numel(), block)))
        return sparse.to_sparse(layout=layout, blocksize=block)
    data, dtype = bytearray(reader.blob(entry["data"])), decode(entry["dtype"])
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    return flat.view(entry["shape"]).clone()
