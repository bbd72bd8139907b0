"""Gives TorchScript's compiler and tracer a form of a compiled module that they accept."""

import contextlib
import functools
import hashlib
import linecache
import math
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trtcore._base import _C
from trtcore._base.errors import UnsupportedError, ignoring_warnings, restored
from trtcore._runtime.program import Program
from trtcore._runtime.torchscript.interface import Interface
from trtcore._runtime.torchscript.source import Source
from trtcore._spec.assignments import require_none
from trtcore._spec.call import CallForm
from trtcore._spec.structure import Structure, rebuild

_SCOPE = {
    "torch": torch,
    "math": math,
    "Tensor": torch.Tensor,
    "annotate": torch.jit.annotate,
    **{name: getattr(typing, name) for name in ("Any", "Dict", "List", "Optional", "Tuple")},
}


def scriptable(form: CallForm, entry: _C.Signature, programs: Sequence[Program], home: torch.Tensor) -> torch.nn.Module:
    """Returns an equivalent module that TorchScript can compile. It shares the programs' tensors."""
    with _refusing("scripted"):
        source = Source(entry, programs)
        interface = Interface(form, _common_result(programs), len(source.held))
        module = _define(source.text + interface.text, interface.classes)["Compiled"]().eval()
        module.register_buffer("home", home, persistent=False)
        for index, tensor in enumerate(source.held):
            module.register_buffer(f"held_{index}", tensor, persistent=False)
        # The caller's own scripting would report a failure in terms of source that the user never wrote.
        torch.jit.script(module)
    return module


def traced_call(
    entry: _C.Signature, programs: Sequence[Program], home: torch.Tensor, tensors: list[torch.Tensor]
) -> Any:
    """Makes a call under `torch.jit.trace` through a scripted function, whose branches and sizes the trace keeps."""
    with _refusing("traced"):
        source, result = Source(entry, programs), _common_result(programs)
        function = _scripted_function(source.text)
        if any(not isinstance(each, torch.TensorType) for each in function.schema.returns[0].type.elements()):
            raise UnsupportedError("it returns a number, which a trace would bake in (torch.jit.script keeps it)")
    return rebuild(result, iter(function(tensors, source.held, home)))


def entry_of(script: Any) -> _C.Signature:
    """Returns the signature of the whole call from a module that was scripted or traced."""
    graph = script.inlined_graph
    checks = [node for node in graph.findAllNodes("trtcore::admits") if node.inputsAt(3).toIValue()]
    return _C.Signature.parse((checks or graph.findAllNodes("trtcore::execute"))[0].inputsAt(1).toIValue())


def _common_result(programs: Sequence[Program]) -> Structure:
    if any(program.result != programs[0].result for program in programs):
        raise UnsupportedError("the structure of its result depends on the sizes of its inputs")
    return require_none(programs[0].result)


@functools.lru_cache(maxsize=64)
def _scripted_function(text: str) -> Any:
    return torch.jit.script(_define(text, {})["run"])


def _define(text: str, classes: dict[str, type]) -> dict[str, Any]:
    """Executes generated source and returns its globals. It registers the text so that TorchScript can read it."""
    name = f"trtcore_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    linecache.cache[f"<{name}>"] = (len(text), None, text.splitlines(keepends=True), f"<{name}>")
    scope: dict[str, Any] = _SCOPE | classes | {"__name__": name}
    for cls in classes.values():
        cls.__module__ = name
    exec(compile(text, f"<{name}>", "exec"), scope)
    return scope


@contextlib.contextmanager
def _refusing(participle: str) -> Iterator[None]:
    try:
        with ignoring_warnings(".*torch.jit.script"):
            yield
    except (RuntimeError, torch.jit.frontend.FrontendError) as error:
        cause = str(restored(error) if isinstance(error, RuntimeError) else error).strip().partition("\n")[0]
        raise UnsupportedError(
            f"the compiled module cannot be {participle}: {cause.rstrip('.:')}. trtcore.save does not have this limit."
        ) from error
