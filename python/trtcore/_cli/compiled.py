"""Opens a compiled model in any of the forms that `build` writes, and saves one."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

import trtcore
from trtcore._errors import InputError
from trtcore._files.kinds import Kind, kind_of
from trtcore._files.plain import load_engine
from trtcore._files.pytorch import save_script
from trtcore._module import CompiledModule
from trtcore._options import Placement, place
from trtcore._runtime.signature import Signature, parsed
from trtcore._structure import describe
from trtcore._torchscript.module import entry_of

PLAIN_SUFFIXES = (".engine", ".plan", ".trt")


@dataclasses.dataclass(frozen=True)
class Runnable:
    """`call` takes the tensors of `signature` in order."""

    call: Callable[[Sequence[torch.Tensor]], Any]
    signature: Signature
    placement: Placement
    module: CompiledModule | None = None

    @classmethod
    def of(cls, module: CompiledModule) -> "Runnable":
        def call(tensors: Sequence[torch.Tensor]) -> Any:
            args, kwargs = module._form.unflatten(tensors)
            return module(*args, **kwargs)

        is_flat = list(module._form.arguments) == [each.name for each in parsed(module._entry).inputs]
        is_plain = is_flat and list(module._form.arguments) == module._form.positional
        placement = Placement(module.device, module.report.executor)
        return cls(
            (lambda tensors: module(*tensors)) if is_plain else call, Signature.read(module._entry), placement, module
        )

    def results(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        returned = self.call(tensors)
        leaves: list[tuple[str, Any]] = []
        if isinstance(returned, dict):
            for name, value in returned.items():
                describe(value, str(name), leaves)
        else:
            describe(returned, "output", leaves)
        return dict(leaves)


def open_compiled(path: str, given: argparse.Namespace) -> Runnable | None:
    """None for a model that has yet to be compiled."""
    kind = kind_of(path)
    if kind is Kind.TRTCORE:
        return Runnable.of(trtcore.load(path, given.device, given.executor, cache=not given.no_cache))
    if kind is Kind.ENGINE:
        return Runnable.of(load_engine(path, given.device))
    if kind is not Kind.COMPILED_SCRIPT:
        return None
    placement = place(given.device, given.executor)
    script = torch.jit.load(path, map_location="cpu" if placement.executor == "reference" else placement.device)
    signature = Signature.read(entry_of(script))
    names = [each.name for each in signature.inputs]
    if set(names) <= {each.name for each in script.forward.schema.arguments}:
        return Runnable(lambda tensors: script(**dict(zip(names, tensors, strict=True))), signature, placement)
    return Runnable(lambda tensors: script(*tensors), signature, placement)


def require_writable(path: str, source: str, suffixes: Sequence[str] = ()) -> None:
    """Before the work, which may be long."""
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(path) or not os.path.basename(path):
        raise InputError(f"'{path}' is a folder; name a file to write")
    if suffixes and not path.lower().endswith(tuple(suffixes)):
        raise InputError(f"the name '{path}' must end in one of {', '.join(suffixes)}")
    if not os.path.isdir(folder):
        raise InputError(f"cannot write '{path}': there is no folder '{folder}'")
    if not os.access(folder, os.W_OK):
        raise InputError(f"cannot write '{path}': there is no permission to write in '{folder}'")
    if os.path.exists(path) and os.path.exists(source) and os.path.samefile(path, source):
        raise InputError(f"'{path}' is the model itself; name another file to write")


def save(module: CompiledModule, path: str, portable: bool = True) -> None:
    if path.lower().endswith(".trtcore"):
        trtcore.save(module, path, portable)
    elif path.lower().endswith(".ts"):
        save_script(module, path)
    else:
        trtcore.save_engine(module, path)
