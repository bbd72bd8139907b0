"""The Python state that a model can reach: how to notice a change, undo it, and copy it all."""

import collections
import contextlib
import copy
import inspect
import logging
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from trtcore._errors import UnsupportedError


class Opaque:
    """An object of trtcore's own, whose attributes are no part of the model's state."""


_CLOSED = (Opaque, type, types.ModuleType, logging.Logger, torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_COLLECTIONS = (list, set, collections.deque)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Tables that every module has, and that no call reads.
_UNREAD = {name for name in vars(torch.nn.Module()) if "backward" in name or "state_dict" in name}
_version = operator.attrgetter("_version")


class Snapshot:
    """What is reachable from an object through containers, attributes, closures and the globals of `forward`."""

    def __init__(self, root: Any, without: Iterable[Any] = ()) -> None:
        self.tensors: list[torch.Tensor] = []
        self.functions: list[Any] = []
        self.modules: list[torch.nn.Module] = []
        self._live: list[Any] = []
        self._saved: list[Any] = []
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        seen, pending = {id(each): each for each in without}, [root]
        while pending:
            value = pending.pop()
            if id(value) not in seen and not isinstance(value, _CLOSED):
                seen[id(value)] = value
                pending.extend(self._visit(value))
        self._tracked = [each for each in self.tensors if type(each) in _PLAIN and _is_tracked(each)]
        self._stamps = self._stamp()

    def _stamp(self) -> list[int]:
        return [*map(_version, self._tracked), *map(torch.Tensor.data_ptr, self._tracked)]

    def storages(self) -> set[int]:
        return set(map(storage_of, self._tracked))

    def _visit(self, value: Any) -> Iterator[Any]:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, types.FunctionType):
            self.functions.append(value)
            yield from (contents for _, contents in _filled_cells(value))
        elif isinstance(value, types.MethodType):
            yield value.__self__
        elif isinstance(value, dict):
            # A subclass may load its items when they are asked for.
            self._live.append(value)
            self._saved.append(dict(dict.items(value)))
            yield from (item for key, item in dict.items(value) if key not in _UNREAD)
        elif isinstance(value, _COLLECTIONS):
            self._live.append(value)
            self._saved.append(next(kind for kind in _COLLECTIONS if isinstance(value, kind))(value))
            yield from value
        elif isinstance(value, tuple):
            yield from value
        elif isinstance(getattr(value, "__dict__", None), dict):
            yield vars(value)
        if isinstance(value, torch.nn.Module):
            self.modules.append(value)
            yield from self._visit_globals(inspect.unwrap(inspect.getattr_static(type(value), "forward")))

    def _visit_globals(self, forward: Any) -> Iterator[Any]:
        if not isinstance(forward, types.FunctionType):
            return
        scope = forward.__globals__
        for name in scope.keys() & forward.__code__.co_names:
            if not isinstance(scope[name], (*_CLOSED, types.FunctionType)):
                self._globals[id(scope), name] = scope, name, scope[name]
                yield scope[name]

    def same_objects(self) -> bool:
        """Whether every container, attribute and global holds what it held."""
        rebound = any(scope.get(name) is not value for scope, name, value in self._globals.values())
        return not rebound and _equal(self._live, self._saved)

    def unchanged(self) -> bool:
        """Whether no tensor was written to either."""
        return self.same_objects() and self._stamp() == self._stamps

    def restore_objects(self) -> None:
        for scope, name, value in self._globals.values():
            scope[name] = value
        for live, saved in zip(self._live, self._saved, strict=True):
            if not _identical(live, saved):
                live.clear()
                (live.update if isinstance(saved, dict | set) else live.extend)(saved)

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Afterwards the objects are as in the snapshot, and each tensor has the memory that it had."""
        views = [each.detach() for each in self._tracked]
        try:
            yield
        finally:
            self.restore_objects()
            for tensor, view in zip(self._tracked, views, strict=True):
                if tensor.data_ptr() != view.data_ptr():
                    tensor.data = view


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_tracked(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_inference()


def _equal(live: Any, saved: Any) -> bool:
    try:
        return bool(live == saved)
    except (RuntimeError, ValueError):  # a tensor or an array was replaced, and they compare element by element
        return False


def _identical(live: Any, saved: Any) -> bool:
    if isinstance(saved, dict):
        return dict.keys(live) == saved.keys() and all(dict.get(live, key) is value for key, value in saved.items())
    return live == saved if isinstance(saved, set) else [*map(id, live)] == [*map(id, saved)]


def _filled_cells(function: Any) -> Iterator[tuple[int, Any]]:
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            yield index, cell.cell_contents


def private_copy(model: torch.nn.Module) -> Any:
    """A deep copy whose hooks and lambdas also refer to the copy, where they referred to the model."""
    reachable = Snapshot(model)
    memo: dict[int, Any] = {id(each): each.detach().clone() for each in reachable.tensors if not each.is_leaf}
    closures = [each for each in reachable.functions if each.__closure__]
    for function in closures:
        cells = tuple(types.CellType() for _ in function.__closure__)
        twin = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
        twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, dict(vars(function))
        memo[id(function)] = twin
    try:
        duplicate = copy.deepcopy(model, memo)
    except Exception as error:
        raise UnsupportedError(
            f"the model does not export, and compiling its parts needs a copy of it, but copy.deepcopy fails: {error}"
        ) from error
    for function in closures:
        for index, contents in _filled_cells(function):
            memo[id(function)].__closure__[index].cell_contents = memo.get(id(contents), contents)
    return duplicate
