"""Finds the user's own forward hooks, which must see every call and which an engine would skip.

A library's hooks are part of how its models work, or only observe, as a profiler's do.
"""

from collections.abc import Iterable
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._frontends.pytorch.state.code import is_installed
from trtcore._frontends.pytorch.state.snapshot import global_hooks

_BEFORE_ALL, _AFTER_ALL = internals.global_forward_pre_hooks, internals.global_forward_hooks


def hooks_all_modules() -> bool:
    """Returns whether the user has a hook on all modules. It is quick enough for every call."""
    return bool(_BEFORE_ALL or _AFTER_ALL) and _any_is_users(global_hooks())


def hooks_inside(module: torch.nn.Module) -> bool:
    """Returns whether the user has a hook on a module inside this one."""
    inside = list(module.modules())[1:]
    own = (hook for each in inside for hook in (*each._forward_hooks.values(), *each._forward_pre_hooks.values()))
    return _any_is_users(own) or (bool(inside) and hooks_all_modules())


def _any_is_users(hooks: Iterable[Any]) -> bool:
    return not all(is_installed(getattr(getattr(each, "__code__", None), "co_filename", "")) for each in hooks)
