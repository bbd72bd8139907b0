"""Opens and saves compiled models, in any of the formats that `trtcore build` writes."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

import trtcore
from trtcore._base import _C
from trtcore._base.errors import UnsupportedError
from trtcore._base.kinds import Kind, kind_of
from trtcore._cli import flags
from trtcore._cli.ports import outputs_of
from trtcore._files.pytorch import save_script
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._runtime.torchscript.scripting import entry_of
from trtcore._spec.options import Location, locate
from trtcore._spec.structure import describe


@dataclasses.dataclass(frozen=True)
class Runnable:
    """A compiled model from any format, whose `call` takes the input tensors of `signature` in order."""

    call: Callable[[Sequence[torch.Tensor]], Any]
    signature: _C.Signature
    location: Location
    module: CompiledModule | None = None

    @classmethod
    def of(cls, module: CompiledModule) -> "Runnable":
        contents = contents_of(module)

        def call(tensors: Sequence[torch.Tensor]) -> Any:
            args, kwargs = contents.form.unflatten(tensors)
            return module(*args, **kwargs)

        is_flat = list(contents.form.arguments) == [each.name for each in contents.signature.inputs]
        is_plain = is_flat and list(contents.form.arguments) == contents.form.positional
        location = Location(module.device, module.report.executor)
        return cls(
            (lambda tensors: module(*tensors)) if is_plain else call,
            contents.signature,
            location,
            module,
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

    def named_results(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the results as `results` does, but an ONNX model's only output under its own name."""
        results = self.results(tensors)
        if self.module is None or list(results) != ["output"] or not contents_of(self.module).programs:
            return results
        return {outputs_of(contents_of(self.module))[0].name: results["output"]}


def open_compiled(path: str, given: argparse.Namespace) -> Runnable | None:
    """Opens a file that holds a compiled model, or returns None if the model has yet to be compiled."""
    kind = kind_of(path)
    if kind in (Kind.TRTCORE, Kind.ENGINE):
        return Runnable.of(trtcore.load(path, given.device, given.executor, cache=flags.cache(given)))
    if kind is not Kind.COMPILED_SCRIPT:
        return None
    location = locate(given.device, given.executor)
    script = torch.jit.load(path, map_location="cpu" if location.executor == "reference" else location.device)
    signature = entry_of(script)
    names = [each.name for each in signature.inputs]
    if set(names) <= {each.name for each in script.forward.schema.arguments}:
        return Runnable(lambda tensors: script(**dict(zip(names, tensors, strict=True))), signature, location)
    return Runnable(lambda tensors: script(*tensors), signature, location)


def compile_for(path: str | None, arguments: tuple[Any, Any, Any], options: dict[str, Any]) -> CompiledModule:
    """Compiles a model that is to be saved at `path`. For a plain plan, every choice is made within TensorRT."""
    if path is None or path.lower().endswith((".trtcore", ".ts")):
        return trtcore.compile(*arguments, **options)
    options = options | {"fallback": False}
    try:
        return trtcore.compile(*arguments, **options)
    except UnsupportedError as error:
        limit = "a plain plan, unlike a .trtcore or .ts file, is one engine"
        raise UnsupportedError(str(error).replace("fallback=False, but", f"{limit}, but")) from error


def save(module: CompiledModule, path: str, portable: bool = True) -> None:
    if path.lower().endswith(".trtcore"):
        trtcore.save(module, path, portable)
    elif path.lower().endswith(".ts"):
        save_script(module, path)
    else:
        trtcore.save_engine(module, path)
