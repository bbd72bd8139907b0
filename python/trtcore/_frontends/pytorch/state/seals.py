"""Notices any write to a tensor's memory, with no work on the GPU until there has been one.

A version counter misses writes through `.data`, and a checksum in every call would read all the weights and wait for
the GPU. So each storage is marked copy-on-write, with no second owner. PyTorch removes that mark, at no cost, before it
lets anything write to the storage. Some reads remove it too, so a checksum then decides.
"""

import functools
import hashlib
import operator
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from trtcore._base import torch_internals as internals

_CHUNK_WORDS = 1 << 20
_form_of = operator.attrgetter("shape", "dtype")
# A storage's seal holds the checksums of its views. A storage that is sealed again gets a new one.
_Seal = dict[Hashable, str]
_seals = weakref.WeakKeyDictionary[torch.UntypedStorage, _Seal]()
_sealing = threading.Lock()
# How many seals have been made. When another watcher of a storage seals it again, only this count shows the write.
_made = 0


class Sealed:
    """The checksums of some tensors, with a quick test of whether they still hold.

    A checksum depends on the values alone, and is the same on every device and in every process.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        with _sealing, torch.no_grad(), internals.DisableTorchFunction(), internals.DisableTorchDispatch():
            self.checksums = _sealed_checksums(tensors)
            self._made = _made
            self._marked = [each for each in tensors if _is_marked(each)]
            self._seals = [_seals[each.untyped_storage()] for each in self._marked]
            self._views = _views(self._marked)
            # Memory that NumPy or a mapped file also reaches takes no mark, and is read in every test.
            self._open = [pair for pair in zip(tensors, self.checksums, strict=True) if not _is_marked(pair[0])]

    def is_intact(self) -> bool:
        """Returns whether the tensors surely have the same values. If not, they may have others."""
        if not all(map(internals.is_copy_on_write, self._marked)) or _views(self._marked) != self._views:
            return False
        if (made := _made) != self._made:
            if any(_seals.get(x.untyped_storage()) is not s for x, s in zip(self._marked, self._seals, strict=True)):
                return False
            self._made = made
        if not self._open:
            return True
        tensors, checksums = zip(*self._open, strict=True)
        with internals.DisableTorchDispatch():
            return _checksums(tensors) == list(checksums)

    def release(self) -> None:
        """Takes the marks off the tensors' memory."""
        with _sealing:
            for tensor in self._marked:
                tensor.untyped_storage().data_ptr()


def _views(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Returns all that assigning to `.data` can change. Reading `data_ptr()` would remove the mark."""
    readers: Any = internals.data_address, torch.Tensor.storage_offset, torch.Tensor.stride, _form_of
    return [list(map(read, tensors)) for read in readers]


def _is_dense(tensor: torch.Tensor) -> bool:
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    return tensor.layout == torch.strided and not (is_wrapper or tensor.is_quantized or tensor.is_nested)


def _is_marked(tensor: torch.Tensor) -> bool:
    return _is_dense(tensor) and internals.is_copy_on_write(tensor) and tensor.untyped_storage() in _seals


def _sealed_checksums(tensors: Sequence[torch.Tensor]) -> list[str]:
    """Returns the tensors' checksums, and computes only those that no intact seal has."""
    global _made

    def view(tensor: torch.Tensor) -> Hashable:
        return tensor.storage_offset(), tensor.stride(), _form_of(tensor)

    for tensor in filter(_is_dense, tensors):
        if not _is_marked(tensor):
            _seals.pop(tensor.untyped_storage(), None)
    known = [_seals[x.untyped_storage()].get(view(x)) if _is_marked(x) else None for x in tensors]
    computed = iter(_checksums([x for x, checksum in zip(tensors, known, strict=True) if checksum is None]))
    checksums = [checksum or next(computed) for checksum in known]
    for tensor, checksum in zip(tensors, checksums, strict=True):
        if _mark(tensor):
            if (storage := tensor.untyped_storage()) not in _seals:
                _seals[storage], _made = {}, _made + 1
            _seals[storage][view(tensor)] = checksum
    return checksums


def _mark(tensor: torch.Tensor) -> bool:
    """Marks the tensor's storage copy-on-write, and returns whether that is possible."""
    # PyTorch stops a storage from resizing once it has lent the memory to NumPy.
    if not _is_dense(tensor) or tensor.is_meta or not tensor.untyped_storage().resizable():
        return False
    try:
        internals.lazy_clone(tensor.detach())
    except RuntimeError:  # the memory is not from one of PyTorch's allocators
        return False
    return True


def _checksums(tensors: Sequence[torch.Tensor]) -> list[str]:
    """Returns a checksum of each tensor's values. All the sums are queued before the first is waited for."""
    sums = [torch.stack(parts) if (parts := list(_sums(each))) else torch.empty(0) for each in tensors]
    return [hashlib.sha256(repr(each.tolist()).encode()).hexdigest()[:16] for each in sums]


def _sums(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yields for each chunk of a tensor the sum of its words times random factors, modulo 2**64."""
    if hasattr(tensor, "__tensor_flatten__"):
        yield from (part for name in tensor.__tensor_flatten__()[0] for part in _sums(getattr(tensor, name)))
    elif tensor.is_quantized:
        yield from _sums(tensor.dequantize())
    elif tensor.is_nested:
        yield from (part for each in tensor.unbind() for part in _sums(each))
    elif tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        yield from (*_sums(sparse.indices()), *_sums(sparse.values()))
    elif tensor.numel() and not tensor.is_meta:
        dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
        words = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
        if len(words) % 4 == 0:
            words = (words.clone() if words.storage_offset() % 4 else words).view(torch.int32)
        yield from ((chunk * _factors(chunk.device)[: len(chunk)]).sum() for chunk in words.split(_CHUNK_WORDS))


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    noise = bytearray(hashlib.shake_128(b"trtcore").digest(8 * _CHUNK_WORDS))
    return torch.frombuffer(noise, dtype=torch.int64).to(device) | 1
