"""Keeps and changes the copy of a model's weights that `update_weights` works on."""

import collections
import copy
import dataclasses
import difflib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from trtcore._base import torch_internals as internals
from trtcore._base.dtypes import host_copy
from trtcore._base.errors import InputError
from trtcore._spec.structure import same_value

_COMPARED_BYTES = 64


@dataclasses.dataclass(frozen=True)
class Weights:
    """Copies of a model's tensors, by the keys that `state_dict` and `named_buffers` give them."""

    tensors: Mapping[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    # The keys that a checkpoint has, which leaves out buffers that are not persistent.
    saved: Sequence[str] = ()
    # The entries of a checkpoint that are no parameter or buffer, such as extra state. They cannot change.
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The names of the model's own attributes.
    attributes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, model: torch.nn.Module | None) -> "Weights":
        if model is None:
            return cls()
        held = dict(model.named_buffers(remove_duplicate=False)) | dict(model.named_parameters(remove_duplicate=False))
        saved, memories = model.state_dict(keep_vars=True), {_memory(each.detach()) for each in held.values()}
        tensors = {key: value.detach() for key, value in (held | saved).items() if isinstance(value, torch.Tensor)}
        tensors = {key: value for key, value in tensors.items() if key in held or _memory(value) in memories}
        extra = {key: value for key, value in saved.items() if key not in tensors}
        extra = copy.deepcopy(internals.tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), extra))
        names = {*vars(model), *(key.partition(".")[0] for key in held), *vars(type(model))}
        return cls(tensors, tuple(saved), extra, frozenset(names - {*dir(torch.nn.Module), "config"}))

    def copied(self, copier: "Copier") -> "Weights":
        return dataclasses.replace(self, tensors={key: copier(value) for key, value in self.tensors.items()})

    def checkpoint(self) -> dict[str, Any]:
        """Returns a `state_dict` of copies, which the caller may change."""
        entries = {**self.copied(Copier(torch.device("cpu"))).tensors, **copy.deepcopy(self.extra)}
        return {key: entries[key] for key in self.saved}

    def checked(self, given: Any) -> dict[str, torch.Tensor]:
        """Returns the entries of a `state_dict` that can be assigned. Raises InputError unless all of them fit."""
        if not isinstance(given, Mapping):
            raise InputError(f"update_weights takes a state_dict, not {type(given).__name__}")
        for key, value in given.items():
            if key not in self.extra:
                _require_fit(self.tensors, key, value)
            elif not _same_entry(self.extra[key], value):
                raise InputError(
                    f"'{key}' cannot take effect, since it is no parameter or buffer. Load it into the model, and "
                    "compile that again."
                )
        return {key: value for key, value in given.items() if key not in self.extra}

    def assign(self, given: Mapping[str, torch.Tensor], read: Sequence[torch.Tensor] | None) -> None:
        """Writes the given values into the weights, in place.

        `read` has the tensors that the compiled call depends on, if those are known.
        """
        own = self.tensors
        changed = [key for key, value in given.items() if not _same(own[key], value)]
        # A whole checkpoint rightly has entries that this call does not use, such as a head for training.
        is_whole = {_memory(own[key]) for key in self.saved if key in own} <= {_memory(own[key]) for key in given}
        used = None if read is None or is_whole else set(map(_memory, read))
        for key in changed:
            if not _is_plain(own[key]):
                raise InputError(f"'{key}' cannot take effect, since it is sparse, quantized or of a subclass")
            if used is not None and _memory(own[key]) not in used and not key.endswith("num_batches_tracked"):
                raise InputError(f"'{key}' cannot take effect, since the compiled call does not read it")
            own[key].copy_(given[key])
        sharing = collections.Counter(_memory(own[key]) for key in given)
        for key, value in given.items():
            if sharing[_memory(own[key])] > 1 and not _same(own[key], value):
                other = next(each for each in changed if each != key and _memory(own[each]) == _memory(own[key]))
                raise InputError(f"'{key}' and '{other}' are tied in the model, but are given different values")

    def require_those_of(self, model: torch.nn.Module | None) -> None:
        """Raises InputError unless the model's parameters equal these weights."""
        for key, value in () if model is None else model.named_parameters():
            if key not in self.tensors or not _same(self.tensors[key], value):
                raise InputError(
                    f"the model's '{key}' is not what the module was compiled with; pass the model's state_dict to "
                    "update_weights"
                )


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_quantized


def _memory(tensor: torch.Tensor) -> Hashable:
    return StorageWeakRef(tensor.untyped_storage()) if _is_plain(tensor) else id(tensor)


class Copier:
    """Copies tensors so that tied ones, and views of one another, still share their memory.

    A tensor whose bytes equal an array in `at_hand` shares that array's memory instead. Such a copy must not be used
    for anything but being copied again.
    """

    def __init__(self, device: torch.device, at_hand: Iterable[np.ndarray] = ()) -> None:
        self._device = device
        self._at_hand = {_likeness(each): each for each in map(torch.from_numpy, at_hand)}
        self._storages: dict[Hashable, torch.UntypedStorage] = {}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
            return tensor.clone().to(self._device)  # torchao's tensors take no `copy`
        if (key := _memory(tensor)) not in self._storages:
            self._storages[key] = self._copy(tensor.untyped_storage())
        copied = torch.empty(0, dtype=tensor.dtype, device=self._device)
        return copied.set_(self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())

    def _copy(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        raw = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        twin = self._at_hand.get(_likeness(raw)) if self._at_hand else None
        if twin is not None and np.array_equal(twin.numpy(), raw.cpu().numpy()):
            # It gets a storage object of its own, so that equal weights do not look tied.
            return torch.from_numpy(twin.numpy()).untyped_storage()
        return (host_copy(raw) if self._device.type == "cpu" else raw.to(self._device, copy=True)).untyped_storage()


def _likeness(raw: torch.Tensor) -> Hashable:
    return len(raw), raw[-_COMPARED_BYTES:].cpu().numpy().tobytes()


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    if wrappers := [each for each in (a, b) if hasattr(each, "__tensor_flatten__")]:  # such as torchao's, which lack ==
        parts = [[getattr(each, name) for name in each.__tensor_flatten__()[0]] for each in wrappers]
        return type(a) is type(b) and len(parts[0]) == len(parts[1]) and all(map(_same, *parts))
    a, b = (each.detach().to_dense().to(a.device) for each in (a, b))
    return a.shape == b.shape and bool(((a == b.to(a.dtype)) | (a.isnan() & b.isnan())).all())


def _same_entry(own: Any, given: Any) -> bool:
    (ours, our_tree), (theirs, their_tree) = internals.tree_flatten(own), internals.tree_flatten(given)
    return our_tree == their_tree and all(
        _same(a, b) if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) else same_value(a, b)
        for a, b in zip(ours, theirs, strict=True)
    )


def _require_fit(weights: Mapping[str, torch.Tensor], key: Any, value: Any) -> None:
    if key not in weights:
        nearest = "".join(f" Did you mean '{each}'?" for each in difflib.get_close_matches(str(key), weights, n=1))
        remedy = " Merge a LoRA into the model's own weights first." if "lora" in str(key).lower() else nearest
        raise InputError(f"the model has no weight {key!r}.{remedy}")
    if not isinstance(value, torch.Tensor) or value.is_meta:
        raise InputError(f"'{key}' must be a tensor that holds values, not {type(value).__name__}")
    if value.shape != weights[key].shape:
        raise InputError(f"'{key}' has the shape {tuple(weights[key].shape)} in the model, not {tuple(value.shape)}")
    if value.is_floating_point() != weights[key].is_floating_point():
        raise InputError(f"'{key}' is {weights[key].dtype} in the model, not {value.dtype}")
