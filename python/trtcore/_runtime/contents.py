"""`Contents`, the one immutable value that a compiled module holds."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from trtcore._base import _C
from trtcore._base.errors import InputError, restoring
from trtcore._runtime.program import Program, describe_tensors
from trtcore._spec.call import CallForm
from trtcore._spec.report import Report


class Rebuilder(Protocol):
    """An object that compiles further programs for a module, for new sizes or new weights.

    Only a module made from a whole model has one, and saved files do not keep it.
    """

    @property
    def captures_late(self) -> bool:
        """Whether some sizes of the range will be captured only when a call first has them."""

    @property
    def state(self) -> Mapping[str, torch.Tensor]:
        """The tensors that calls change, by the model's names for them."""

    @property
    def weights(self) -> Any:
        """The copy of the model's weights in host memory."""

    def with_sizes(self, contents: "Contents", tensors: Sequence[torch.Tensor]) -> "Contents":
        """Returns the contents with one more program, which takes these tensors."""

    def with_all_sizes(self, contents: "Contents") -> "Contents":
        """Returns the contents with programs for the rest of the range, unless that takes too many."""

    def with_weights(self, contents: "Contents", weights: Mapping[str, torch.Tensor], refit: bool) -> "Contents":
        """Returns the contents with new weights and the same state."""

    def with_room(
        self, contents: "Contents", program: Program, sizes: Mapping[str, int], tensors: Sequence[torch.Tensor] | None
    ) -> "Contents":
        """Returns the contents with engines that take these values of a program's sizes from data."""

    def unplaced(self, contents: "Contents") -> "Contents":
        """Returns the contents with no operator placed outside TensorRT, and the same state."""


@dataclasses.dataclass(frozen=True, eq=False)
class Contents:
    """Everything that a call of a compiled module uses.

    It is replaced as a whole, so a call runs entirely on the old contents or entirely on the new.
    """

    form: CallForm
    # The signature of the whole stated range, of which each program covers a part.
    signature: _C.Signature
    programs: tuple[Program, ...]
    report: Report
    rebuilder: Rebuilder | None = None
    # The program that serves every call, if there is just one. It checks the call's shapes itself.
    only: Program | None = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        is_alone = len(self.programs) == 1 and not self.captures_late
        object.__setattr__(self, "only", self.programs[0] if is_alone else None)

    @property
    def captures_late(self) -> bool:
        return self.rebuilder is not None and self.rebuilder.captures_late

    def engines(self) -> list[tuple[torch.Tensor, str]]:
        """Returns the plan and the signature of each engine, in the report's order."""
        return [engine for program in self.programs for engine in program.engines()]

    def state(self) -> list[torch.Tensor]:
        """Returns the state tensors of all the programs, each once."""
        return list({id(each): each for program in self.programs for each in program.state}.values())

    def program_for(self, tensors: Sequence[torch.Tensor]) -> Program | None:
        """Returns the program that takes these tensors, or None. Raises InputError if they are outside the range."""
        described = describe_tensors(tensors)
        self.signature.check(described)
        index = _C.first_accepting([each.signature for each in self.programs], described)
        return None if index is None else self.programs[index]

    def takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Says whether some program accepts these arguments, whatever the values in their tensors."""
        try:
            with restoring():
                return self.program_for(self.form.flatten(args, kwargs)) is not None
        except InputError:
            return False
