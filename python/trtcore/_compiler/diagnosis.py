"""Finds the operator at which a compiled module first differs from its model.

It bisects with engines that each hold the model up to one operator. Marking every tensor of one engine as an output
would be simpler, but would change what TensorRT fuses.
"""

import bisect
import dataclasses
import enum
import functools
import glob
import math
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch

from trtcore._base.accuracy import error_of, local_error_of
from trtcore._base.errors import AccuracyError, Error
from trtcore._base.progress import Step, log
from trtcore._compiler.settings import Settings
from trtcore._spec.report import Place, describe_place

_CAUSES = {
    "precision": "rounding or overflow in lower precision",
    "converter": "trtcore's conversion of it, since the reference executor is wrong too",
    "tensorrt": "TensorRT, since the reference executor is right on the same network",
}


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """The first operator at which a compiled module differs from its model, with the cause and a remedy.

    - `op`, `module` and `source` are the operator, the path of its submodule, and the line that calls it.
    - `cause` is "precision" (rounding or overflow), "converter" (trtcore's conversion) or "tensorrt".
    - `error` is the relative error just after the operator.
    - `options` holds the options of `compile` that avoid it. It is empty if the model's own dtypes are too narrow.
    """

    __module__ = "trtcore"

    op: str
    module: str
    source: str
    cause: str
    error: float
    options: dict[str, list[str]]

    def __str__(self) -> str:
        size = (
            f"a relative error of {self.error:.3g}" if math.isfinite(self.error) else "NaN, infinity or another shape"
        )
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        remedy = f"pass {options}" if options else "compile the model in float32 with the option precision"
        return (
            f"Results first part at {describe_place(self.op, self.module, self.source)}, with {size}. The cause is "
            f"{_CAUSES[self.cause]}. To avoid it, {remedy}."
        )


class CutMode(enum.Enum):
    """How a cut of the model is compiled and run. Every mode but AS_ASKED uses the reference executor."""

    AS_ASKED = enum.auto()
    REFERENCE = enum.auto()
    # In the model's own precision.
    EXACT = enum.auto()
    # In the model's own precision, with every operator but the last left to the model's own runtime.
    ALONE = enum.auto()

    def applied_to(self, asked: Settings) -> Settings:
        """Returns the settings for compiling a cut in this mode."""
        if self is CutMode.AS_ASKED:
            return dataclasses.replace(asked, builder=asked.builder.uncached())
        settings = dataclasses.replace(asked, builder=asked.builder.on_reference_executor())
        return settings if self is CutMode.REFERENCE else settings.exact()


Measure = Callable[[torch.Tensor, torch.Tensor], float]
# The second measure is tried only if the first finds nothing, since rounding alone often moves single elements further
# than it allows.
MEASURES: tuple[Measure, ...] = (error_of, local_error_of)


class Cuts(Protocol):
    """The cuts of a model: for each operator in `places`, the model up to and including that operator.

    A cut returns every value that the rest of the model reads, and `error` compares those with the model's.
    """

    places: list[Place]
    tolerance: float
    on_tensorrt: bool
    # Whether the options lower the precision, and whether the model itself has half types.
    is_lowered: bool
    is_narrow: bool
    # The function with which `error` compares two results.
    measure: Measure

    def error(self, index: int, mode: CutMode) -> float: ...


def guilty(cuts: Cuts, step: Step) -> Diagnosis | None:
    """Returns the diagnosis of the first operator whose cut is wrong, or None if no cut is."""
    for measure in MEASURES:
        cuts.measure = measure
        if found := _bisected(cuts, step):
            return found
    return None


def _bisected(cuts: Cuts, step: Step) -> Diagnosis | None:
    error = functools.cache(cuts.error)

    def parts(index: int, mode: CutMode = CutMode.AS_ASKED) -> bool:
        step(f"Comparing up to {describe_place(*cuts.places[index])}")
        return error(index, mode) > cuts.tolerance

    index = bisect.bisect_left(range(len(cuts.places)), True, key=parts)
    if index == len(cuts.places):
        return None
    place = cuts.places[index]
    named = [glob.escape(place.module) or place.op]
    options = {"run_in_torch": named}
    if cuts.on_tensorrt and not parts(index, CutMode.REFERENCE):
        cause = "tensorrt"
    elif cuts.is_lowered and not parts(index, CutMode.EXACT):
        cause, options = "precision", {"keep_fp32": named}
    elif cuts.is_narrow and not parts(index, CutMode.ALONE):
        cause, options = "precision", {}
    else:
        cause = "converter"
    return Diagnosis(*place, cause, error(index, CutMode.AS_ASKED), options)


def unplaced(difference: AccuracyError) -> NoReturn:
    """Raises AccuracyError for a difference that none of the cuts shows."""
    raise AccuracyError(f"{difference}. No engine that is cut short shows it, so it has no one place.")


def explained(error: AccuracyError, find: Callable[[Any], Diagnosis | None]) -> AccuracyError:
    """Adds a diagnosis and a remedy to an error, and returns it. `find` diagnoses the inputs of the failed call."""
    try:
        error.diagnosis = find(error.inputs)
    except Error as failure:
        log.info("The search for the operator at fault failed: %s", failure)
    found = error.diagnosis or "Keep the modules at fault out of the engine with run_in_torch."
    error.args = (f"{error}. {found} verify=False accepts the difference.",)
    return error
