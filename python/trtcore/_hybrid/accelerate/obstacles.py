"""Finds what rules out an engine for one call, although the engine takes its arguments."""

from collections.abc import Sequence

import torch

from trtcore._base import torch_internals as internals
from trtcore._hybrid.accelerate.baseline import Baseline
from trtcore._hybrid.accelerate.hooks import hooks_all_modules
from trtcore._runtime.gradients import in_forward_mode

_is_grad_enabled, _any_requires_grad = torch.is_grad_enabled, internals.any_requires_grad


def obstacle_to(tensors: Sequence[torch.Tensor], device: torch.device, baseline: Baseline) -> str | None:
    """Returns the reason why the original must make a call with these tensors, if there is one."""
    if (_is_grad_enabled() and (_any_requires_grad(*tensors) or baseline.needs_gradients())) or in_forward_mode():
        return "they need gradients; call under torch.no_grad()"
    if torch.is_autocast_enabled(device.type) or internals.is_transforming():
        return "they run under autocast or torch.func"
    if hooks_all_modules():
        return "there is a hook on all modules"
    if baseline.modes_asked and any(is_on() for is_on in baseline.modes_asked):
        return "the model asks which mode PyTorch is in; call under torch.no_grad() alone"
    return None
