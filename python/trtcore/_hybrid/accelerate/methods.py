"""Sets callables in the place of one module's methods, and keeps them out of that module's copies."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from trtcore._base.errors import UnsupportedError
from trtcore._frontends.pytorch.state.opaque import Interposed, is_added


class Method(Interposed):
    """A callable that is set as one method of a module, and passes each call to `function` with the original."""

    def __init__(self, module: torch.nn.Module, name: str, function: Callable[..., Any]) -> None:
        if isinstance(earlier := vars(module).get(name), Method):
            earlier.remove()
        self._attributes, self.name, self._function = vars(module), name, function
        self.replaces_attribute, self.__wrapped__ = name in vars(module), getattr(module, name, None)
        vars(module)[name] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        self._function = lambda original, /, *args, **kwargs: original(*args, **kwargs)
        self.withdraw(self._attributes)


def keep_out_of_copies(module: torch.nn.Module) -> list[Method]:
    """Stops `copy.copy`, `DataParallel` and TorchScript from copying what is interposed, which calls `module`."""
    methods = {"__getstate__": _state, "_replicate_for_data_parallel": _replica, "__prepare_scriptable__": _unscripted}
    return [Method(module, name, function) for name, function in methods.items()]


def _unscripted(original: Any) -> NoReturn:
    raise UnsupportedError(
        "a module that trtcore.accelerate has changed cannot be scripted. Script a copy.deepcopy of it, which has no "
        "engines, or the result of trtcore.compile, which has."
    )


def _state(original: Callable[[], Any]) -> Any:
    state = original()
    return _without_interposed(state) if type(state) is dict else state


def _replica(original: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    replica = original()
    replica.__dict__ = _without_interposed(vars(replica))
    return replica


def _without_interposed(attributes: dict[str, Any]) -> dict[str, Any]:
    kept = ((name, each) for name, each in attributes.items() if not is_added(name, each))
    return {name: each.__wrapped__ if issubclass(type(each), Interposed) else each for name, each in kept}
