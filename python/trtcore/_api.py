"""`compile` and `explain`."""

from collections.abc import Mapping
from typing import Any

import torch

from trtcore._capture.export import CaptureError
from trtcore._capture.model import Subject
from trtcore._compilation import Compilation
from trtcore._errors import restoring
from trtcore._module import CompiledModule
from trtcore._options import Options
from trtcore._partial.module import compile_in_parts
from trtcore._partial.state import Snapshot
from trtcore._progress import progress
from trtcore._report import Report


def compile(model: Any, inputs: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any) -> CompiledModule:
    """Compiles a model into TensorRT engines, and returns a module that is called like it.

    `model` is a module, a function, an ExportedProgram, TorchScript or the path of one, and is never changed.
    `inputs` is one tensor, or a tuple or list of the positional arguments; `kwargs` holds the keyword arguments.
    Any tensor in them may be a `trtcore.Input`. docs/api.md lists the options. Of a model that does not
    export, the parts that do are compiled; see docs/partial-models.md.
    """
    settings = Options.parse(options)
    with restoring(), progress(settings.progress) as step, torch.inference_mode(False):
        subject = Subject.of(model, inputs, kwargs)
        before = Snapshot(subject.flat.model)
        try:
            return Compilation(subject, settings, step).module()
        except CaptureError as refusal:
            before.restore_objects()
            return compile_in_parts(subject, settings, step, refusal)


def explain(model: Any, inputs: Any = None, kwargs: Mapping[str, Any] | None = None, **options: Any) -> Report:
    """The report that `compile` would give for these arguments, without building anything."""
    settings = Options.parse(options)
    with restoring(), progress(settings.progress) as step, torch.inference_mode(False):
        subject = Subject.of(model, inputs, kwargs)
        before = Snapshot(subject.flat.model)
        try:
            return Compilation(subject, settings, step).explanation()
        except CaptureError as refusal:
            before.restore_objects()
            return compile_in_parts(subject, settings, step, refusal, explaining=True).report
