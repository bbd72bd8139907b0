"""`CompiledModule`, the result of `compile`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from trtcore._call import CallForm
from trtcore._errors import InputError, restored
from trtcore._report import Report
from trtcore._runtime.program import Program, describe_tensors
from trtcore._runtime.signature import parsed
from trtcore._structure import rebuild

# Compiles the model for input shapes that no program covers yet.
Recapture = Callable[[Sequence[torch.Tensor]], Program]

_recapturing = threading.Lock()


class CompiledModule(torch.nn.Module):
    """Runs a compiled model. It is called like the original, and `report` says what was compiled.

    Its device and dtypes are fixed, so `.to()`, `.cuda()` and `.half()` leave it as it is.
    """

    __module__ = "trtcore"

    def __init__(
        self,
        form: CallForm,
        entry: str,
        programs: Sequence[Program],
        report: Report,
        attributes: Mapping[str, Any],
        recapture: Recapture | None = None,
    ) -> None:
        super().__init__()
        self.report = report
        self._form = form
        # The signature of the whole stated range, of which each program covers a part.
        self._entry = entry
        self._programs = torch.nn.ModuleList(programs)
        self._recapture = recapture
        for name, value in attributes.items():
            setattr(self, name, value)
        # Kept out of nn.Module's tables, whose lookup is slow.
        self.__dict__["_only"] = programs[0] if len(programs) == 1 and recapture is None else None
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._form.flatten(args, kwargs)
        try:
            program = self._only or self._program_for(tensors)
            return rebuild(program.result, iter(program.run(tensors)))
        except RuntimeError as error:
            original = restored(error)
            if original is error:
                raise
        raise original

    def _program_for(self, tensors: Sequence[torch.Tensor]) -> Program:
        described = describe_tensors(tensors)
        parsed(self._entry).check(described)
        if (program := self._covering(described)) is not None:
            return program
        if self._recapture is None:
            raise InputError(
                f"the model could not be captured for the shapes {[shape for _, shape in described]}, although "
                "they are within its range. Use other sizes, or compile again with these as opt_shape to see why."
            )
        with _recapturing:
            if (program := self._covering(described)) is None:
                program = self._recapture(tensors)
                self._programs.append(program)
            return program

    def _covering(self, described: list[tuple[str, list[int]]]) -> Any:
        return next((each for each in self._programs if parsed(each.signature).accepts(described)), None)

    def warmup(self) -> "CompiledModule":
        """Loads every engine and compiles its kernels now, so that the first real call is fast."""
        for program in self._programs:
            program.warm_up()  # type: ignore[operator]
        return self

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "CompiledModule":
        return self

    def __repr__(self) -> str:
        return f"CompiledModule({str(self.report).splitlines()[0]})"
