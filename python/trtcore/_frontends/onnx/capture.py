"""Captures an ONNX model, at one point of its shape space, as the graph that a PyTorch model would give."""

import dataclasses
import fnmatch
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from trtcore._base import torch_internals as internals
from trtcore._base import tracing as _tracing
from trtcore._base.dtypes import torch_dtype
from trtcore._base.progress import silenced
from trtcore._frontends.onnx.tracing.tracer import Tracer
from trtcore._frontends.onnx.translation import NodeError, Spoiled, Translation
from trtcore._frontends.onnx.verify import Original
from trtcore._frontends.pytorch.capture.export import Capture, CaptureError
from trtcore._frontends.pytorch.capture.guards import TracedSizes
from trtcore._frontends.pytorch.capture.model import FlatModel
from trtcore._spec.report import Place
from trtcore._spec.space import Point, ShapeSpace
from trtcore._spec.structure import Container, describe

_CPU = torch.device("cpu")
# The time that TensorRT takes to build a loop that is written out grows faster than its steps. So more than the usual
# number are written out only where that is the last way to keep it in an engine.
_USUAL_STEPS, _MOST_STEPS = 32, 128


@dataclasses.dataclass
class Translator:
    """The maker of one model's captures. `names` are the globs of `run_in_torch` and `keep_fp32`."""

    model: ir.Model
    weights: Mapping[ir.Value, Tensor]
    # What its captures are verified with, for as long as that has the same weights.
    original: Original | None
    names: Sequence[str] = ()
    # The inputs whose values are the same in every call, by position.
    decided: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    most_steps: int = _USUAL_STEPS
    # The nodes that run in ONNX Runtime, and those that nothing can run, with the reasons.
    hosted: dict[ir.Node, str] = dataclasses.field(default_factory=dict)
    lost: dict[ir.Node, str] = dataclasses.field(default_factory=dict)
    # Those of the former that hold a loop of too many steps.
    long_loops: set[ir.Node] = dataclasses.field(default_factory=set)
    # How nodes were written out, and the initializers whose values a capture depends on.
    changes: dict[Place, str] = dataclasses.field(default_factory=dict)
    baked: set[str] = dataclasses.field(default_factory=set)

    def write_out_more(self) -> bool:
        """Has later captures write out longer loops, and says whether that may change anything."""
        if self.most_steps == _MOST_STEPS or not self.long_loops:
            return False
        self.hosted = {node: reason for node, reason in self.hosted.items() if node not in self.long_loops}
        self.most_steps, self.long_loops = _MOST_STEPS, set()
        return True

    def _is_named(self, node: ir.Node) -> bool:
        return any(fnmatch.fnmatchcase(each or "", glob) for glob in self.names for each in (node.op_type, node.name))

    def capture(self, space: ShapeSpace, point: Point) -> Capture:
        """Raises CaptureError if the model does not work at these sizes. Its cause then names the node."""
        tracer, sizes = Tracer(self.most_steps), TracedSizes(space, point)
        examples = functools.partial(_examples, space, point)
        translation = Translation(self.model, self.weights, self.hosted, self._is_named, examples)
        with _tracing.lock, silenced("torch.fx", "torch._subclasses"):
            shapes = space.shapes({each.name: tracer.symbol(each, point[each.name]) for each in space.symbols})
            with torch.inference_mode():
                inputs = sizes.fakes = [
                    tracer.input(x, torch_dtype(each.dtype)) for x, each in zip(shapes, space.bindings, strict=True)
                ]
            try:
                with tracer.tracing():
                    given = [torch.tensor(self.decided[at]) if at in self.decided else x for at, x in enumerate(inputs)]
                    results = translation.results(given)
                    results |= {"stranded": translation.stranded} if translation.lost else {}
                    leaves: list[tuple[str, Any]] = []
                    forms = {name: describe(value, name, leaves) for name, value in results.items()}
                    result = next(iter(forms.values())) if len(forms) == 1 else Container("mapping", dict, forms)
                    module = tracer.finish(leaves)
            except Spoiled:
                self.hosted |= translation.hosted
                self.long_loops |= translation.long_loops
                return self.capture(space, point)
            except NodeError as error:
                raise CaptureError(str(error), sizes.region()) from error
        constants = {node: value for node, (_, value) in tracer.held.items()}
        if (fault := sizes.read(tracer.inputs, [torch.fx.Graph(), module.graph], constants)) is not None:
            raise CaptureError(f"the model refuses them, since it {fault}", sizes.region())
        self.hosted |= translation.hosted
        self.long_loops |= translation.long_loops
        self.lost |= translation.lost
        self.changes |= tracer.changes
        self.baked |= {name.removeprefix(f"{FlatModel.PREFIX}.") for name in tracer.baked}
        return Capture(
            module, result, point, tracer.inputs, sizes.bindings, tracer.held, [], sizes.guards, sizes.translator
        )


def _examples(space: ShapeSpace, point: Point) -> list[Tensor]:
    with internals.disable_current_modes():
        return space.examples(point, _CPU)
