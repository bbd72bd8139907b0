"""Finds the operators and modules that `run_in_torch` or `keep_fp32` names."""

import contextlib
import difflib
import fnmatch
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from trtcore._base import torch_internals as internals
from trtcore._base.errors import InputError, warn
from trtcore._frontends.pytorch.capture.nodes import module_paths
from trtcore._spec.options import Options

aten = torch.ops.aten
# Besides views, a composite operator may call these around the one operator that does its work.
_INCIDENTAL = {aten.clone, aten.empty, aten._unsafe_view}
_NAMES_KEY = "trtcore_names"


class Selection:
    """The set of nodes that one option names.

    An entry is an operator, as an object or by name, or a glob of module paths. Any other entry raises InputError.
    """

    def __init__(self, option: str, entries: Iterable[Any], paths: Sequence[str]) -> None:
        self.operators: set[Any] = set()
        self.option = option
        self._patterns: list[str] = []
        # The names of each entry's overloads.
        self._overloads: dict[str, set[str]] = {}
        for entry in entries:
            if isinstance(entry, str) and fnmatch.filter(paths, entry):
                self._patterns.append(entry)
            elif overloads := _overloads(entry):
                self.operators.update(overloads)
                self._overloads[str(entry)] = set(map(str, overloads))
            else:
                known = [*paths, *(f"aten.{name}" for name in torch.ops.aten)]
                nearest = difflib.get_close_matches(str(entry), known, n=1)
                raise InputError(
                    f"{option}: {entry!r} is neither a module of the model nor an operator such as 'aten.relu'."
                    + (f" Did you mean '{nearest[0]}'?" if nearest else "")
                )

    @classmethod
    def of(cls, option: str, options: Options, paths: Sequence[str]) -> "Selection":
        """Returns the selection that an option makes in a model whose submodules have these paths."""
        return cls(option, getattr(options, option), paths)

    def __contains__(self, node: Any) -> bool:
        return any(True for _ in self.matches(node))

    def matches(self, node: Node) -> Iterator[str]:
        """Yields the entries that name this node."""
        yield from (entry for entry, names in self._overloads.items() if not names.isdisjoint(_names_of(node)))
        if self._patterns:
            # A container such as a ModuleList is never called, so it shows only in the paths of its members.
            parts = [path.split(".") for path in module_paths(node)]
            paths = {".".join(each[: end + 1]) for each in parts for end in range(len(each))}
            yield from (pattern for pattern in self._patterns if fnmatch.filter(paths, pattern))


class Tally:
    """The entries of `run_in_torch` and `keep_fp32` that have matched nothing in any of a model's graphs so far."""

    def __init__(self, options: Options) -> None:
        self._left = {
            (option, str(entry)) for option in ("run_in_torch", "keep_fp32") for entry in getattr(options, option)
        }

    @classmethod
    def shared(cls, given: Any, options: Options) -> "Tally":
        """Returns the tally that all the graphs of one torch.compile share.

        They are recognised by `given`, their options object, which is all that they have in common.
        """
        tally = cls(options)
        return _shared.setdefault((id(given), frozenset(tally._left)), (tally, given))[0] if tally._left else tally

    def count(self, selections: Iterable[Selection], graphs: Iterable[torch.fx.Graph]) -> None:
        """Removes the entries that match a node of these graphs."""
        calls = [node for graph in graphs for node in graph.nodes if node.op == "call_function"]
        self._left -= {(each.option, entry) for each in selections for node in calls for entry in each.matches(node)}

    def warn(self, but: Sequence[str] = ()) -> None:
        """Warns once of each entry that is left, except for globs that match one of the paths in `but`."""
        left, self._left = self._left, set()
        for option, entry in sorted(each for each in left if not fnmatch.filter(but, each[1])):
            warn(
                f"{option}: {entry!r} matches nothing in what has been captured, so it has no effect there. "
                "The report's `operations` name the operators and modules that are in engines."
            )


# Each tally is stored with its options object, so that no other object can get that object's id.
_shared: dict[Hashable, tuple[Tally, Any]] = {}


def _overloads(entry: Any) -> list[Any]:
    if isinstance(entry, str):
        parts = entry.removeprefix("torch.ops.").replace("::", ".").split(".")
        entry = torch.ops
        for part in parts:
            entry = getattr(entry, part, None)
    if isinstance(entry, internals.OpOverloadPacket):
        return [getattr(entry, overload) for overload in entry.overloads()]
    return [entry] if isinstance(entry, internals.OpOverload) else []


def _names_of(node: Node) -> set[str]:
    """Returns the names of the node's operator, of those that it was decomposed from, and of its `_worker_of`."""
    if _NAMES_KEY not in node.meta:
        names = {str(each) for each in (node.target, node.meta.get("original_aten"), _worker_of(node)) if each}
        sources = list(node.meta.get("from_node", ()))
        while sources:
            names.add((source := sources.pop()).target)
            sources += source.from_node
        node.meta[_NAMES_KEY] = names
    return node.meta[_NAMES_KEY]


class _Calls(internals.TorchDispatchMode):
    """A mode that records the operators called under it, except for views and those in `_INCIDENTAL`."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view and func.overloadpacket not in _INCIDENTAL:
            self.seen.add(func)
        return func(*args, **(kwargs or {}))


def _worker_of(node: Node) -> Any:
    """Returns the one operator that does this call's work, such as reflection_pad2d for pad, or addmm for linear."""

    def size(value: Any) -> Any:
        return value.node.hint if isinstance(value, torch.SymInt) else value

    def stand_in(argument: Node) -> Any:
        if not isinstance(value := argument.meta["val"], torch.Tensor):
            return size(value)
        return torch.empty([*map(size, value.shape)], dtype=value.dtype, device="meta")

    target: Any = node.target
    if not (isinstance(target, internals.OpOverload) and target._can_decompose()):
        return None
    # There is no such operator if the call's sizes or its work depend on data.
    with contextlib.suppress(Exception):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), stand_in)
        with _Calls() as calls:
            target(*args, **kwargs)
        return calls.seen.pop() if len(calls.seen) == 1 else None
    return None
