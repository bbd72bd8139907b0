"""Watches a model while it is traced, for actions that the trace would miss or would really carry out."""

import contextlib
import dataclasses
import re
import sys
import types
from collections.abc import Set
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from trtcore._base import torch_internals as internals
from trtcore._base.errors import is_library_file
from trtcore._frontends.pytorch.state.reachable import storage_of
from trtcore._spec.structure import Structure

_IN_PLACE = re.compile(r"(?!requires_grad_)_?[a-z]\w*[^_]_(\.\w+)?|__(setitem|i(?!n|t)\w+)__")
_GET_DATA, _SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__  # type: ignore[attr-defined]
_QUESTIONS = {
    torch.Tensor.is_contiguous: "layout",
    torch.Tensor.stride: "layout",
    torch.Tensor.requires_grad.__get__: "requires_grad",  # type: ignore[attr-defined]
}


@dataclasses.dataclass
class Trace:
    """The notes on the latest trace of a model."""

    # The structure of the model's result, or None until the model has returned.
    result: Structure | None = None
    # Whether the model changed any object that it can reach.
    changed: bool = False
    # Whether the model was stopped before a write to a tensor that is neither a buffer nor a parameter.
    stopped: bool = False
    # What the user's code has asked about a tensor besides its values, in any trace so far.
    asked: set[str] = dataclasses.field(default_factory=set)
    # The attributes that the user's code has looked for on a tensor and not found, likewise.
    lacked: set[str] = dataclasses.field(default_factory=set)

    def reset(self) -> None:
        self.result, self.changed, self.stopped = None, False, False


class Supervising(TorchFunctionMode):
    """A mode that stops a trace before it writes to one of the real storages `held`.

    It also raises again any error of the tracer that the model catches, since the model would then take a path that
    real calls do not.
    """

    def __init__(self, trace: Trace, held: Set[int]) -> None:
        super().__init__()
        self._trace = trace
        self._held = held
        self._errors: list[RuntimeError] = []
        self._patches = contextlib.ExitStack()

    def __enter__(self) -> "Supervising":
        make = GuardOnDataDependentSymNode.__init__

        def noting(error: Any, *args: Any) -> None:
            make(error, *args)
            self._errors.append(error)

        def lacking(tensor: Any, name: str) -> Any:
            if not is_library_file(sys._getframe(1).f_code.co_filename):
                self._trace.lacked.add(name)
            return object.__getattribute__(tensor, name)

        self._patches.enter_context(mock.patch.object(GuardOnDataDependentSymNode, "__init__", noting))
        self._patches.enter_context(mock.patch.object(internals.FakeTensor, "__getattr__", lacking, create=True))
        super().__enter__()
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        self._patches.close()
        for error in self._errors if kind is None else ():
            # A traceback begins at the frame that caught the error.
            if error.__traceback__ and not is_library_file(error.__traceback__.tb_frame.f_code.co_filename):
                raise error

    def __torch_function__(self, func: Any, classes: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == _GET_DATA:  # export would not trace through `.data`
            return args[0].detach()
        self._trace.changed |= func == _SET_DATA
        try:
            if self._is_held(_written(func, args, kwargs)):
                self._trace.stopped = True
                raise RuntimeError("the model writes to a tensor that is neither a buffer nor a parameter")
            return func(*args, **kwargs)
        except RuntimeError as error:
            self._errors.append(error)
            raise

    def note_question(self, func: Any, caller: types.FrameType) -> None:
        if func in _QUESTIONS and not is_library_file(caller.f_code.co_filename):
            self._trace.asked.add(_QUESTIONS[func])

    def _is_held(self, value: Any) -> bool:
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            return False
        with internals.DisableTorchFunction():
            return value.layout == torch.strided and storage_of(value) in self._held


def _written(function: Any, args: Any, kwargs: Any) -> Any:
    in_place = function == _SET_DATA or _IN_PLACE.fullmatch(getattr(function, "__name__", ""))
    return args[0] if in_place and args else kwargs.get("out")
