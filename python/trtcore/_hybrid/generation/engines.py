"""Compiles the modules of a generator, and joins them with the model's front."""

import copy
import dataclasses
import types
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trtcore._base.errors import AccuracyError, first_line, warn
from trtcore._base.progress import Step
from trtcore._frontends.pytorch.capture.export import CaptureError
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.capture.selection import Tally
from trtcore._frontends.pytorch.entry import compile_part
from trtcore._frontends.pytorch.isolation import private_copy
from trtcore._frontends.pytorch.state.loans import Agreement, Loan, require_own
from trtcore._hybrid.generation import front, step
from trtcore._hybrid.generation.cache import CachePool, Steps
from trtcore._hybrid.generation.decoding import Decoder
from trtcore._hybrid.generation.encoder import encoder_call, use_engines
from trtcore._hybrid.generation.layout import Layout, embedding_of
from trtcore._hybrid.generation.operators import OPERATORS
from trtcore._hybrid.generation.survey import sample_source
from trtcore._hybrid.generation.trial import agrees, require_faithful_copies, tried_layout
from trtcore._runtime.module import CompiledModule, contents_of
from trtcore._runtime.recordable import can_record
from trtcore._spec.options import Options
from trtcore._spec.report import Report

# What PEFT puts before the keys of the model that it wraps.
_WRAPPER_PREFIX = "base_model.model."


class Engines:
    """The parts of a generator that depend on the weights. They never change, so a call keeps those it began with.

    `outline` is the model with its parameters on the meta device. `modules` has the compiled "step", and for an
    encoder-decoder also "source" and perhaps "encoder". `weights` has at least those of the front.
    """

    def __init__(
        self, outline: Any, layout: Layout, modules: Mapping[str, CompiledModule], weights: Mapping[str, Tensor]
    ) -> None:
        self.outline, self.layout, self.modules, self.agreement = outline, layout, modules, Agreement()
        fast, programs = modules["step"], contents_of(modules["step"]).programs
        kept = {name: weights[name] for name in front.kept_tensors(outline, "encoder" in modules) if name in weights}
        with torch.inference_mode(False):
            own = front.with_weights(outline, kept, fast.device)
        front.stop_at_decoder(own)
        if "encoder" in modules:
            use_engines(own, modules["encoder"])
        recordable = fast.device.type == "cuda" and all(can_record(each.graph, OPERATORS) for each in programs)
        steps = Steps(layout, fast.device, embedding_of(own), fast, modules.get("source"), recordable)
        self.decoder = Decoder(own, CachePool(steps), outline.dtype)
        self.report = _joined([each.report for each in modules.values()])

    @classmethod
    def of(
        cls, model: Any, layout: Layout, modules: Mapping[str, CompiledModule], loans: Sequence[Loan] = ()
    ) -> "Engines":
        """Returns the engines of modules that were compiled from this model."""
        engines = cls(front.with_weights(model, {}, torch.device("cpu")), layout, modules, front.tensors_of(model))
        engines.agreement = Agreement([each for each in loans if each.has_weights], model)
        return engines

    def unwrapped(self, weights: Any) -> Any:
        """Returns a `state_dict` of a PEFT model with the keys of the model inside it, and any other as it is."""
        if not (hasattr(self.outline, "peft_config") and isinstance(weights, Mapping)):
            return weights
        return {name.removeprefix(_WRAPPER_PREFIX): each for name, each in weights.items()}

    def with_weights(self, given: Any, refit: bool) -> "Engines":
        """Returns engines with these weights in place of the old. Recorded steps go on using the old ones."""
        require_own(self.agreement.loans)
        modules, given = copy.deepcopy(dict(self.modules)), self.unwrapped(given)
        if isinstance(given, Mapping):
            # Each module reads only some of the weights, and accepts the others only as part of a whole checkpoint.
            old = modules["step"].state_dict()
            replaced = {old[name].data_ptr() for name in given if name in old}
            given = {name: each for name, each in old.items() if each.data_ptr() not in replaced} | dict(given)
        for module in modules.values():
            module.update_weights(given, refit=refit)
        return Engines(self.outline, self.layout, modules, modules["step"].state_dict())


def _joined(reports: list[Report]) -> Report:
    joined = copy.deepcopy(reports[0])
    for report in reports[1:]:
        joined.include(report)
    # Our own operators are between the engines because that is faster.
    own = {str(each.overloadpacket) for each in OPERATORS}
    joined.fallbacks = [each for each in joined.fallbacks if each.op not in own]
    return joined


@torch.no_grad()
def compile_engines(
    model: Any, max_length: int, max_batch: int, options: Options, tell: Step, tally: Tally, updatable: bool
) -> Engines:
    """Compiles each module whole or not at all, since parts around the cache would be slower than the model."""
    tell("Comparing steps with the model's generate")
    layout, by_operator = tried_layout(model, max_length, max_batch)
    loans = require_faithful_copies(model, layout)
    step.prepare(stepped := private_copy(model), by_operator)
    calls = {"step": (step.step_function(stepped, layout), step.step_inputs(stepped, layout))}
    if layout.source_layers:
        if encoding := encoder_call(private_copy(model), layout):
            calls["encoder"] = encoding
        names, most = ["batch", "tokens", None], {"batch": max_batch, "tokens": layout.max_source}
        source = step.ranged(sample_source(model, 1, layout.max_source, layout.source_width), names, [most], **most)
        calls["source"] = types.MethodType(step.read_source, stepped), [source]

    modules = {}
    for name, (function, inputs) in calls.items():
        own = dataclasses.replace(options, run_in_torch=(*options.run_in_torch, *OPERATORS))
        # Decoding has so few shapes that each is worth kernels of its own. A source is too little work for buckets.
        own.specialize |= name != "encoder"
        samples = step.later_steps(inputs, layout) if name == "step" else ()
        call = dataclasses.replace(ModelCall.of(function, inputs, None), is_internal=True)
        try:
            modules[name] = compile_part(call, own, tell, tally, samples, updatable)
        except CaptureError as error:
            # An encoder runs once for each text, so the steps are worth having without it.
            if name != "encoder" or not options.fallback:
                raise
            warn(f"the encoder runs in PyTorch, since {first_line(error)}")
    engines = Engines.of(model, layout, modules, loans)
    # A CUDA graph has kernels of its own, which verifying the step does not run.
    if options.verify and not (options.lowers or layout.attends_by_operator or agrees(engines.decoder, model)):
        raise AccuracyError("the model's own attention gives other logits in the engines; use the original model")
    return engines
