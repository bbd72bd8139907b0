"""Implements `state_dict`, `load_state_dict` and access to attributes for a compiled module."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trtcore._base.errors import InputError, UnsupportedError
from trtcore._runtime.contents import Contents, Rebuilder

_FROM_THE_MODEL = (
    "Of the model it has only the call, `config`, `dtype` and `device`, so take anything else from the original model. "
    "For a fast model that keeps all its attributes and methods, use trtcore.accelerate(model)."
)
_INSTEAD = {
    "save": "Use trtcore.save(module, path).",
    "save_engine": "Use trtcore.save_engine(module, path).",
    "engine": "For its engine, use trtcore.save_engine(module, path).",
}


class StatefulModule(torch.nn.Module):
    """A base of `CompiledModule` that exposes the model's weights and state under the model's own names.

    It refuses an assignment that would not reach the engines.
    """

    _contents: Contents

    def update_weights(self, state_dict: Mapping[str, torch.Tensor]) -> Any:
        raise NotImplementedError

    @property
    def _rebuilder(self) -> Rebuilder | None:
        # A module that is being made or unpickled has no contents yet.
        return self._contents.rebuilder if "_contents" in vars(self) else None

    def _rebuilder_for(self, work: str) -> Rebuilder:
        if (rebuilder := self._rebuilder) is None:
            raise UnsupportedError(
                f"{work} needs the captured graph of a whole model, which a module lacks if it was loaded, unpickled, "
                "compiled in parts or read by TensorRT's parser. Use the original model, and compile that again; "
                "trtcore.save keeps a module as it is."
            )
        return rebuilder

    @contextlib.contextmanager
    def _between_calls(self) -> Iterator[None]:
        with contextlib.ExitStack() as turns, torch.inference_mode(False), torch.no_grad():
            for program in self._contents.programs:
                turns.enter_context(program.turn())
            yield

    def _set_state(self, values: Mapping[str, torch.Tensor]) -> None:
        """Copies into the module's state those of the values that belong to it, and ignores the rest."""
        with self._between_calls():
            for key, tensor in self._rebuilder_for("update_weights").state.items():
                if key in values:
                    tensor.copy_(values[key])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # PyTorch's tracers ask for the variables themselves, and engines have none.
        if keep_vars:
            return
        rebuilder = self._rebuilder_for("state_dict")
        entries = rebuilder.weights.checkpoint()
        with self._between_calls():
            entries |= {key: each.to("cpu", copy=True) for key, each in rebuilder.state.items() if key in entries}
        destination.update({prefix + key: value for key, value in entries.items()})

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, _: Any, __: bool, missing: list[str], unexpected: list[str], ___: Any
    ) -> None:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if not given and self._rebuilder is None:
            return
        weights = self._rebuilder_for("load_state_dict").weights
        missing += [prefix + key for key in weights.saved if key not in given]
        unexpected += [prefix + key for key in given if key not in weights.saved]
        if known := {key: value for key, value in given.items() if key in weights.saved}:
            self.update_weights(known)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if self._rebuilder is not None and name in (state := self._rebuilder.state):
                return state[name]
            if name.startswith("_"):
                raise
        raise AttributeError(f"a compiled module has no attribute '{name}'. {_INSTEAD.get(name, _FROM_THE_MODEL)}")

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        """Yields one empty parameter, so that `next(module.parameters())` tells the device and dtype as usual."""
        empty = torch.empty(0, dtype=vars(self).get("dtype"), device=vars(self)["device"])
        yield torch.nn.Parameter(empty, requires_grad=False)

    def __setattr__(self, name: str, value: Any) -> None:
        rebuilder = self._rebuilder
        if name.startswith("_") or name in vars(self):
            super().__setattr__(name, value)
        elif rebuilder is not None and name in rebuilder.state:
            self.update_weights({name: value})
        elif isinstance(value, torch.Tensor | torch.nn.Module) or (rebuilder and name in rebuilder.weights.attributes):
            raise InputError(
                f"setting '{name}' would not reach the engines, in which the model's attributes are baked in. For a "
                "weight, use update_weights; otherwise change the model and compile it again."
            )
        else:
            super().__setattr__(name, value)
