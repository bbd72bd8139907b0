"""A stand-in for `torch_tensorrt.ptq`, which calibrates a model for int8."""

import enum
from collections.abc import Iterable, Iterator
from typing import Any

from trtcore.compat._rules import stand_ins, warn_once

__all__ = ["CalibrationAlgo", "DataLoaderCalibrator"]
__getattr__ = stand_ins("ptq.")

CalibrationAlgo = enum.Enum(
    "CalibrationAlgo", "ENTROPY_CALIBRATION ENTROPY_CALIBRATION_2 LEGACY_CALIBRATION MINMAX_CALIBRATION"
)


class DataLoaderCalibrator:
    """The calibration inputs in a data loader, whose batches are tensors, or a tensor followed by labels."""

    def __init__(self, dataloader: Iterable[Any], device: Any = None, **settings: Any) -> None:
        self._batches = dataloader
        for name in settings:
            warn_once(f"{name} has no effect, since trtcore measures the scales in its own way, in every compile")

    def __iter__(self) -> Iterator[Any]:
        return (batch[0] if isinstance(batch, list | tuple) else batch for batch in self._batches)
