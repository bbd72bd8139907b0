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
from trtcore._frontends.pytorch.state.boxes import FILES
from trtcore._frontends.pytorch.state.code import changed_by, names_in
from trtcore._frontends.pytorch.state.holders import keys_in
from trtcore._frontends.pytorch.state.opaque import Interposed, is_added
from trtcore._frontends.pytorch.state.sharing import copied_together, ids_sharing_memory, sharing_memory
from trtcore._frontends.pytorch.state.snapshot import Snapshot, name_of
from trtcore._frontends.pytorch.state.threads import LOCKS
from trtcore._frontends.pytorch.weights import Copier

_CONTAINERS = (dict, collections.OrderedDict, list, set, collections.deque)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# A deep copy of these is cheap, and makes them refer to the model's copy.
_WRAPPERS = (tuple, types.MethodType, functools.partial)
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
    return model if any(_identity(each) in copies for each in named) else twin


def _identity(value: Any) -> int:
    """Returns the id of the object that a value stands for. An integer may be such an id itself."""
    return value if type(value) is int else id(value)


def may_tell_copies_apart(reached: Snapshot) -> bool:
    """Returns whether the model's modules or tensors are keys of a table, or are also known from outside it."""
    parts = {at: x for at, x in reached.places.items() if isinstance(x, torch.nn.Module | torch.Tensor)}
    inside = {at for at in parts if reached.is_inside(at)}
    named = [*(x for at, x in parts.items() if at not in inside), *reached.keys(), *reached.each(int)]
    return not {id(parts[at]) for at in inside}.isdisjoint(map(_identity, named))


def table_without_copies(reached: Snapshot) -> str | None:
    """Returns the name of a table in which the user's code looks up the model's modules, and would miss their copies.

    One that the code also writes to is a cache or a record, which takes the copies in.
    """
    own = {id(x) for at, x in reached.places.items() if isinstance(x, torch.nn.Module) and reached.is_inside(at)}
    last_name, code = reached.authorship().last_name, reached.users_code()
    named = {name for each in code for name in (*names_in(each).attributes, *each.co_freevars)}
    only_read = named.difference(*map(changed_by, code))
    for path, table in reached.places.items():
        if isinstance(table, dict | set | frozenset | weakref.WeakKeyDictionary | weakref.WeakSet):
            # A deep copy of the model's own table has the copies as keys, but the old ids.
            is_copied = reached.is_inside(path)
            keys = [each for each in keys_in([table]) if type(each) is int or not is_copied]
            if not own.isdisjoint(map(_identity, keys)) and (name := last_name(path)) in only_read:
                return name
    return None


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
    own = {id(value) for path, value in reached.places.items() if reached.is_inside(path)}
    memo = {id(each): each for each in reached.places.values() if id(each) not in own and type(each) not in _WRAPPERS}
    memo |= {id(each): each for each in reached.each(_UNIQUE)} | _memory_copies(reached, own, parameters, move)
    lines, authors = (at for at, each in reached.places.items() if isinstance(each, queue.Queue)), reached.authorship()
    memo |= {id(reached.places[at]): reached.places[at] for at in lines if not authors.is_own_queue(at)}
    twins = [(each, _twin(each, own)) for each in reached.each(types.FunctionType)]
    memo |= {id(function): twin for function, twin in twins}
    try:
        duplicate = copy.deepcopy(model, memo)
        # A deep copy of a parameter lacks its attributes, and a moved tensor has the old ones.
        for old in (each for each in reached.tensors if type(each) in _PLAIN and memo.get(id(each), each) is not each):
            held = {name: copy.deepcopy(x, memo) if id(x) in own else x for name, x in vars(old).items()}
            vars(memo[id(old)]).update(held)
    except Exception as error:
        raise UnsupportedError(f"trtcore needs a copy of this model, but copy.deepcopy fails: {error}") from error
    for function, twin in twins:
        if twin is not function:
            _redirect(function, twin, memo)
    _redirect_weak_references(reached, duplicate, memo)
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


def _redirect_weak_references(original: Snapshot, duplicate: Any, copies: dict[int, Any]) -> None:
    """Points the weak references of a model's copy at the copies of their referents, which `deepcopy` does not."""
    references = {at: x() for at, x in original.places.items() if type(x) is weakref.ref and original.is_inside(at)}
    if moved := {at: copies[id(x)] for at, x in references.items() if copies.get(id(x), x) is not x}:
        reached = Snapshot(duplicate)
        for path in moved.keys() & reached.places.keys():
            # `deepcopy` has replaced a weak proxy by an object.
            kind: Any = weakref.ref if type(reached.places[path]) is weakref.ref else weakref.proxy
            reached.put(path, kind(moved[path]))


def _like(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    twin = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
    return with_attributes(twin, old)


def with_attributes(twin: torch.Tensor, original: torch.Tensor) -> torch.Tensor:
    """Gives the copy of a plain tensor the attributes that Python code has set on the original, and returns it."""
    if type(original) in _PLAIN:
        vars(twin).update(vars(original))
    return twin


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return None


def _twin(function: types.FunctionType, own: set[int]) -> types.FunctionType:
    """Returns a copy of a function for `_redirect`, or the same one if it refers to nothing of the model's."""

    def is_own(value: Any) -> bool:
        return id(value) in own and not isinstance(value, str | int | float | None)

    cells = [types.CellType() if is_own(_cell_value(each)) else each for each in function.__closure__ or ()]
    scope = function.__globals__
    if any(is_own(scope.get(name)) for name in names_in(function.__code__).globals):
        scope = dict(scope)
    elif all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True)):
        return function
    twin = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, tuple(cells))
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, dict(vars(function))
    return twin


def _redirect(function: types.FunctionType, twin: types.FunctionType, copies: dict[int, Any]) -> None:
    """Points the closure and the globals of `twin` at the copies of what `function` refers to."""
    for old, new in zip(function.__closure__ or (), twin.__closure__ or (), strict=True):
        if new is not old:
            new.cell_contents = copies.get(id(old.cell_contents), old.cell_contents)
    if twin.__globals__ is not function.__globals__:
        for name in names_in(function.__code__).globals & function.__globals__.keys():
            twin.__globals__[name] = copies.get(id(function.__globals__[name]), function.__globals__[name])
