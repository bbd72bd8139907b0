"""Copies a model, so that what trtcore does to it never reaches the user's own."""

import collections
import contextvars
import copy
import functools
import queue
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from trtcore._base.errors import UnsupportedError
from trtcore._frontends.pytorch.redirection import Redirection, has_own_contents
from trtcore._frontends.pytorch.state.boxes import FILES
from trtcore._frontends.pytorch.state.holders import identity_of
from trtcore._frontends.pytorch.state.loans import PARTS
from trtcore._frontends.pytorch.state.opaque import Interposed, is_added
from trtcore._frontends.pytorch.state.reachable import name_of
from trtcore._frontends.pytorch.state.sharing import copied_together, ids_sharing_memory, sharing_memory
from trtcore._frontends.pytorch.state.snapshot import Snapshot
from trtcore._frontends.pytorch.state.threads import LOCKS
from trtcore._frontends.pytorch.weights import Copier

_CONTAINERS = (dict, collections.OrderedDict, list, set, collections.deque)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# These cannot be copied, or are there to reach other threads, so a copy of the model shares them.
_UNIQUE = (
    *LOCKS,
    threading.local,
    contextvars.ContextVar,
    queue.SimpleQueue,
    threading.Condition,
    threading.Event,
    threading.Semaphore,
    *FILES,
)


def stand_in(model: Any) -> Any:
    """Returns a copy of the tree of modules that has its own buffers, and shares parameters and all other objects.

    If one of the shared objects refers back to the tree or to its memory, it returns the model itself, since the two
    would disagree.
    """
    copies: dict[int, Any] = {}
    copy_tensor, originals = _tensor_copier(), list[torch.Tensor]()

    def copied(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        if type(value) in weakref.ProxyTypes:
            return value
        if type(value) is torch.Tensor:
            originals.append(value)
            return copies.setdefault(id(value), _like(value, copy_tensor(value)))
        if type(value) is torch.nn.Parameter and value.is_inference():  # which export cannot take
            return copies.setdefault(id(value), torch.nn.Parameter(copy_tensor(value), requires_grad=False))
        if isinstance(value, Interposed):
            return copied(value.__wrapped__)
        if type(value) is types.MethodType:
            return types.MethodType(value.__func__, copied(value.__self__))
        if type(value) is tuple:
            return tuple(map(copied, value))
        if type(value) in _CONTAINERS:
            twin = copies[id(value)] = copy.copy(value)
            for key in () if type(value) is set else value.keys() if isinstance(value, dict) else range(len(value)):
                twin[key] = copied(value[key])
            return twin
        if _is_plain_module(value):
            twin = copies[id(value)] = object.__new__(type(value))
            vars(twin).update({name: copied(x) for name, x in vars(value).items() if not is_added(name, x)})
            return twin
        return value

    twin = copied(model)
    reached = Snapshot(twin)
    named = [*reached.places.values(), *reached.keys()]
    if reached.each(np.ndarray) and not ids_sharing_memory(Snapshot(model)).isdisjoint(copies):
        return model
    named += _sharing_storage(originals, reached.each(torch.nn.Parameter))
    return model if any(identity_of(each) in copies for each in named) else twin


def may_tell_copies_apart(reached: Snapshot) -> bool:
    """Returns whether any of the model's objects is the key of a table, or is also known from outside the model."""
    inside, is_users = reached.inside(), bool(reached.users_code())
    own = {id(each) for each in inside.values() if isinstance(each, PARTS) or (is_users and has_own_contents(each))}
    named = [*(x for at, x in reached.places.items() if at not in inside), *reached.keys(), *reached.each(int)]
    return not own.isdisjoint(map(identity_of, named))


def _sharing_storage(tensors: Iterable[torch.Tensor], others: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the plain tensors that share their storage with one of `others`."""

    def dense(candidates: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
        return (x for x in candidates if type(x) in _PLAIN and x.layout == torch.strided and not x.is_nested)

    storages = {each.untyped_storage() for each in dense(others)}
    return [each for each in dense(tensors) if each.untyped_storage() in storages]


def _is_plain_module(value: Any) -> bool:
    is_module = isinstance(value, torch.nn.Module) and not isinstance(value, torch.jit.ScriptModule)
    return is_module and not hasattr(value.__class__, "__del__")


def _tensor_copier() -> Any:
    """Returns a function that copies a tensor on its own device. Tensors that share memory still do as copies."""
    copiers = functools.cache(Copier)
    return lambda tensor: copiers(tensor.device)(tensor.detach())


def private_copy(model: Any, parameters: bool = False, move: tuple[torch.device, torch.device] | None = None) -> Any:
    """Returns a deep copy of a model, or of a method of one.

    The copy shares the model's parameters unless `parameters` is set. Hooks and lambdas refer to the copy where they
    referred to the model, and still reach the user's other objects. With `move`, all its tensors on the first device
    go to the second, and not only those that `.to()` knows.
    """
    reached = Snapshot(model)
    own = set(map(id, reached.inside().values()))
    memo = {id(each): each for each in reached.places.values() if id(each) not in own}
    memo |= {id(each): each for each in reached.each(_UNIQUE)} | _memory_copies(reached, own, parameters, move)
    lines, authors = (at for at, each in reached.places.items() if isinstance(each, queue.Queue)), reached.authorship()
    memo |= {id(reached.places[at]): reached.places[at] for at in lines if not authors.is_own_queue(at)}
    redirection = Redirection(reached, own, memo)
    try:
        duplicate = copy.deepcopy(model, memo)
        # A deep copy of a parameter lacks its attributes, and a moved tensor has the old ones.
        for old in (each for each in reached.tensors if type(each) in _PLAIN and memo.get(id(each), each) is not each):
            held = {name: copy.deepcopy(x, memo) if id(x) in own else x for name, x in vars(old).items()}
            vars(memo[id(old)]).update(held)
        redirection.finish(duplicate)
    except Exception as error:
        raise UnsupportedError(f"trtcore needs a copy of this model, but copy.deepcopy fails: {error}") from error
    return duplicate


def _memory_copies(
    reached: Snapshot, own: set[int], parameters: bool, move: tuple[torch.device, torch.device] | None
) -> dict[int, Any]:
    """Returns, by their ids, what takes the place of the tensors and arrays that `deepcopy` must not copy itself."""
    weights, copy_tensor = reached.each(torch.nn.Parameter), _tensor_copier()
    tensors = [each for each in reached.tensors if id(each) in own]
    # A deep copy would part a parameter from its views.
    views = [each for each in _sharing_storage(tensors, weights) if type(each) is torch.Tensor]
    tied = (each for each in _sharing_storage(tensors, views) if each.is_leaf)
    made = {id(each): _like(each, copy_tensor(each)) if parameters else each for each in tied}
    made |= {id(each): each.detach().clone() for each in tensors if not each.is_leaf}
    for group in sharing_memory(reached):
        together = zip(group, copied_together(group), strict=True)
        made |= {id(x): _like(x, new) if isinstance(x, torch.Tensor) else new for x, new in together if id(x) in own}
    made |= {} if parameters else {id(each): each for each in weights}
    if move is not None and move[0] != move[1]:
        copier, moving = Copier(move[1]), (x for x in tensors if type(x) in _PLAIN and x.device == move[0])
        made |= {id(each): _like(each, copier(each.detach())) for each in moving}
    return made


def require_movable(model: Any, device: torch.device) -> None:
    """Raises UnsupportedError if moving the model's tensors to `device` would part one from a NumPy array."""
    reached = Snapshot(model)
    shared = ids_sharing_memory(reached)
    for path, each in reached.places.items():
        if isinstance(each, torch.Tensor) and id(each) in shared and each.device != device:
            raise UnsupportedError(
                f"the model has state, and '{name_of(path)}' shares its memory with a NumPy array, which it cannot do "
                f"on {device}. Give one of the two a copy."
            )


def _like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    twin = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
    return with_attributes(twin, old)


def with_attributes(twin: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Gives the copy of a plain tensor the attributes that Python code has set on the original, and returns it."""
    if type(original) in _PLAIN:
        vars(twin).update(vars(original))
    return twin
