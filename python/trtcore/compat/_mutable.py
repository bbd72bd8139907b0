"""`MutableTorchTensorRTModule`: an accelerated twin of a model, which updates its engines by itself."""

import copy
import functools
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch

import trtcore
from trtcore._base.atomic import replacing
from trtcore._base.errors import InputError
from trtcore._base.progress import verbose
from trtcore._hybrid.accelerate.adaptive import MOST_COMPILES
from trtcore._spec.options import locate
from trtcore.compat._compiling import bytes_of
from trtcore.compat._rules import StandIn
from trtcore.compat._settings import options_for

_SHARED = "_parameters", "_buffers", "_non_persistent_buffers_set"


class _Updater:
    """The accelerated model behind a mutable module, with the handle that it updates after a call that missed."""

    def __init__(self, model: torch.nn.Module, options: dict[str, Any], debug: bool, archive: bytes | None) -> None:
        self.model, self.options, self.debug = model, options, debug
        self._misses_in_a_row = 0
        if archive is None:
            self.handle = trtcore.accelerate(model, **options)
            return
        with tempfile.NamedTemporaryFile(prefix="trtcore-") as file:
            file.write(archive)
            file.flush()
            where = {name: options[name] for name in ("executor", "cache") if name in options}
            self.handle = trtcore.load(file.name, into=model, **where)

    def method(self, name: str) -> Callable[..., Any]:
        """Returns one of the model's methods in a form that runs without gradients, and then updates the engines."""
        original = getattr(self.model, name)
        return functools.update_wrapper(functools.partial(self._call, original), original, (), ())

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            result = function(*args, **kwargs)
        count = self._misses_in_a_row = self._misses_in_a_row + 1 if self.handle._parts.has_news else 0
        # A model whose calls never repeat is compiled less and less often.
        if count and (count <= MOST_COMPILES or count.bit_count() == 1):
            with verbose(self.debug):
                self.handle.update()
        return result


class MutableTorchTensorRTModule(torch.nn.Module):
    """A module of the model's own class that shares its weights, and compiles again whenever a call needs that.

    A call with new sizes, or after a change to the weights or submodules, runs in PyTorch and then updates the engines.
    `settings` are those of `compile`. `report` says what is in engines.
    """

    _updater: _Updater
    set_expected_dynamic_shape_range = StandIn("MutableTorchTensorRTModule.set_expected_dynamic_shape_range")
    set_weight_streaming_ctx = StandIn("MutableTorchTensorRTModule.set_weight_streaming_ctx")

    def __new__(cls, pytorch_model: torch.nn.Module, *, debug: bool = False, **settings: Any) -> Any:
        if not isinstance(pytorch_model, torch.nn.Module) or isinstance(pytorch_model, torch.jit.ScriptModule):
            raise InputError(f"the model must be a plain nn.Module, not {type(pytorch_model).__name__}; use compile")
        if isinstance(pytorch_model, MutableTorchTensorRTModule):
            raise InputError("the model is a MutableTorchTensorRTModule already")
        options = options_for(pytorch_model, settings)
        weight = next(pytorch_model.parameters(), None)
        location = locate(options.pop("device"), options.get("executor", "auto"), getattr(weight, "device", None))
        return _around(_twin(pytorch_model.to(location.device), {}), options, debug)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since the attributes are those of the model."""

    @property
    def report(self) -> trtcore.Report:
        """The report of what is in engines now, with the counts of the calls so far."""
        return self._updater.handle.report

    def __reduce_ex__(self, protocol: Any) -> Any:
        own = self._updater
        archive = bytes_of(lambda path: trtcore.save(own.handle, path)) if self.report.engines else None
        # A saved file holds none of the user's data, and an operator is pickled by its name.
        names = {option: list(map(str, own.options[option])) for option in ("run_in_torch", "keep_fp32")}
        return _around, (own.model, own.options | names | {"calibration": None}, own.debug, archive)

    @staticmethod
    def save(module: "MutableTorchTensorRTModule", path: str | os.PathLike[str]) -> None:
        """Pickles the model together with its engines."""
        data = bytes_of(lambda temporary: torch.save(module, temporary))
        with replacing(path) as file:
            file.write(data)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "MutableTorchTensorRTModule":
        """Unpickles a file from `save`. That can run any code, so load only files that you trust."""
        return torch.load(path, map_location=None if torch.cuda.is_available() else "cpu", weights_only=False)


def _around(model: torch.nn.Module, options: dict[str, Any], debug: bool, archive: bytes | None = None) -> Any:
    """Accelerates a model in place, and returns a mutable module with the very same attributes.

    Pickles name this function.
    """
    updater, kind = _Updater(model, options, debug, archive), type(model)
    members = {"_updater": updater, "__module__": kind.__module__}
    for name in filter(functools.partial(hasattr, kind), ("forward", "generate")):
        members[name] = property(functools.partial(lambda name, _: updater.method(name), name))
    mutable: Any = object.__new__(type(kind.__name__, (MutableTorchTensorRTModule, kind), members))
    object.__setattr__(mutable, "__dict__", vars(model))
    return mutable


def _twin(module: Any, twins: dict[int, Any]) -> Any:
    """Returns a copy of a tree of modules that has the same tables of weights, so that the original stays eager."""
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return module
    if id(module) not in twins:
        twin = twins[id(module)] = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict) and name not in _SHARED else value
        twin._modules.update({name: _twin(child, twins) for name, child in module._modules.items()})
    return twins[id(module)]
