"""Compiles a PyTorch model whole where it can be captured so, and otherwise in parts."""

from trtcore._base.progress import Step
from trtcore._frontends.pytorch.capture.export import CaptureError
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.entry import compile_whole, explain_whole
from trtcore._frontends.pytorch.state.study import StateError
from trtcore._hybrid.parts.module import compile_in_parts
from trtcore._runtime.module import CompiledModule
from trtcore._spec.options import Options
from trtcore._spec.report import Report


def compile_model(model: ModelCall, options: Options, step: Step) -> CompiledModule:
    try:
        return compile_whole(model, options, step)
    except (CaptureError, StateError) as refusal:
        if not options.fallback:
            raise
        return compile_in_parts(model, options, step, refusal)


def explain_model(model: ModelCall, options: Options, step: Step) -> Report:
    try:
        return explain_whole(model, options, step)
    except (CaptureError, StateError) as refusal:
        return compile_in_parts(model, options, step, refusal, explaining=True).report
