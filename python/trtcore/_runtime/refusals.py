"""Turns the error of a fallback operator that refuses its input values into an InputError."""

import re
import traceback

import torch

from trtcore._base.errors import InputError

# These errors are not caused by the values: they are trtcore's own, or come from the device or its memory.
_OTHER_CAUSE = re.compile(r"\[trtcore\.|cuda|cudnn|cublas|cufft|cusolver|alloc", re.IGNORECASE)
_CONTROL_FLOW = (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


class _IndexInputError(InputError, IndexError):
    """An InputError that is also an IndexError, so that handlers for PyTorch's error still catch it."""


class _LinAlgInputError(InputError, torch.linalg.LinAlgError):
    """An InputError that is also PyTorch's LinAlgError, for a matrix that cannot be factored."""


_CLASSES: dict[type, type[InputError]] = {
    IndexError: _IndexInputError,
    torch.linalg.LinAlgError: _LinAlgInputError,
    ValueError: InputError,
    RuntimeError: InputError,
}


def as_input_error(error: Exception, program: torch.fx.GraphModule) -> InputError | None:
    """Returns an InputError that names the operator, or None unless an ATen operator refused its values."""
    if type(error) not in _CLASSES or (type(error) is RuntimeError and _OTHER_CAUSE.search(str(error))):
        return None
    # FX writes one statement for each node, which starts with its name.
    file = program.forward.__code__.co_filename
    lines = (frame.line or "" for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file)
    name = next(lines, "").partition(" = ")[0]
    node = next((each for each in program.graph.nodes if each.name == name), None)
    if node is None or not (getattr(node.target, "namespace", None) == "aten" or node.target in _CONTROL_FLOW):
        return None
    return _CLASSES[type(error)](f"{node.meta.get('place', node.target)}: {error}")
