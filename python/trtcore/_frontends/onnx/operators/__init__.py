"""The rules that write ONNX's operators as PyTorch's. Importing a family's module registers its rules."""

from trtcore._frontends.onnx.operators import (  # noqa: F401
    attention,
    control,
    detection,
    indexing,
    layers,
    microsoft,
    movement,
    pointwise,
    quantized,
    recurrent,
    reductions,
    resize,
    windows,
)
