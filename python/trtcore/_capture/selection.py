"""The operators and modules that `run_in_torch` or `keep_fp32` names."""

import difflib
import fnmatch
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from trtcore._capture.nodes import module_paths
from trtcore._errors import InputError


class Selection:
    """Takes operators, as objects or by name, and globs of module paths. One that matches nothing is an error."""

    def __init__(self, option: str, entries: Iterable[Any], model: torch.nn.Module | None) -> None:
        self.operators: set[Any] = set()
        self._patterns: list[str] = []
        paths = [] if model is None else [path for path, _ in model.named_modules(remove_duplicate=False) if path]
        for entry in entries:
            if isinstance(entry, str) and fnmatch.filter(paths, entry):
                self._patterns.append(entry)
            elif overloads := _overloads(entry):
                self.operators.update(overloads)
            else:
                known = [*paths, *(f"aten.{name}" for name in torch.ops.aten)]
                nearest = difflib.get_close_matches(str(entry), known, n=1)
                raise InputError(
                    f"{option}: {entry!r} is neither a module of the model nor an operator such as 'aten.relu'."
                    + (f" Did you mean '{nearest[0]}'?" if nearest else "")
                )

    def __contains__(self, node: Node) -> bool:
        paths = module_paths(node)
        named = node.target in self.operators or node.meta.get("original_aten") in self.operators
        return named or any(fnmatch.filter(paths, pattern) for pattern in self._patterns)


def _overloads(entry: Any) -> list[Any]:
    if isinstance(entry, str):
        parts = entry.removeprefix("torch.ops.").replace("::", ".").split(".")
        entry = torch.ops
        for part in parts:
            entry = getattr(entry, part, None)
    if isinstance(entry, torch._ops.OpOverloadPacket):
        return [getattr(entry, overload) for overload in entry.overloads()]
    return [entry] if isinstance(entry, torch._ops.OpOverload) else []
