"""Implements `compile` for a model that torch.export cannot capture whole."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base import tracing as _tracing
from trtcore._base.dtypes import torch_dtype
from trtcore._base.errors import UnsupportedError, failed_on_examples, first_line, warn
from trtcore._base.progress import Step, log
from trtcore._base.randomness import without_rewinding
from trtcore._compiler.plan_builder import warn_of_reference_executor
from trtcore._engines import tensorrt as _tensorrt
from trtcore._files.archive import Writer
from trtcore._frontends.pytorch.capture.lookalikes import require_copies_alike
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.isolation import private_copy, require_movable, with_attributes
from trtcore._frontends.pytorch.state.loans import Agreement, require_own
from trtcore._frontends.pytorch.state.study import StateError
from trtcore._frontends.pytorch.state.watch import leaving_no_trace, trial_run
from trtcore._hybrid.accelerate.calls import Sample
from trtcore._hybrid.accelerate.context import PartsContext
from trtcore._hybrid.accelerate.shipping import write_parts
from trtcore._hybrid.parts.copy import AcceleratedCopy
from trtcore._hybrid.parts.dynamo import DynamoGraph
from trtcore._runtime.casting import cast_input
from trtcore._runtime.contents import Contents
from trtcore._runtime.gradients import refusing_gradients
from trtcore._runtime.module import CompiledModule
from trtcore._spec.assignments import Assignments, observe
from trtcore._spec.options import Location, Options, locate
from trtcore._spec.report import LayerTime, Report, joined_path
from trtcore._spec.signature import located
from trtcore._spec.structure import mapped


class PartialModule(CompiledModule):
    """A compiled module that runs the model's own Python around engines. It takes any call that the model takes."""

    def __init__(
        self, model_call: ModelCall, context: PartsContext, location: Location, run: Any, agreement: Agreement
    ) -> None:
        space, device = model_call.space, location.device
        signature = located(_C.Signature(space.bindings, symbols=space.symbols), location)
        # The programs belong to the modules of its parts.
        contents = Contents(dataclasses.replace(model_call.flat.form, absent=()), signature, (), context.report)
        super().__init__(contents, model_call.attributes() | {"device": device})
        self._context = context
        self._dtypes = [(torch_dtype(each.dtype), each.name) for each in space.bindings]
        self._cast_inputs = context.options.cast_inputs
        self._warned_of_move = False
        self._agreement = agreement
        self._run = run

    @property
    def report(self) -> Report:
        """The report of the parts that have been compiled so far."""
        return self._run.parts.report() if isinstance(self._run, AcceleratedCopy) else self._context.report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if internals.is_tracing() or _tracing.is_exporting_here():
            self._shipped("traced or exported")
        sample = Sample.of(args, kwargs)
        call = functools.partial(self._call_in_agreement, sample, args, kwargs)
        if torch.is_grad_enabled() and any(each.requires_grad for each in sample.tensors):
            return refusing_gradients(call, sample.tensors)
        with torch.no_grad():
            return call()

    def _call_in_agreement(self, sample: Sample, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._agreement.require()
        result = self._call_fitted(sample, args, kwargs)
        self._agreement.require()
        return result

    def _call_fitted(self, sample: Sample, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Makes the call on the engines' device, and with the caller's own containers unless a tensor has to change."""
        given = self._contents.form.flatten(args, kwargs) if self._cast_inputs else ()
        cast = {id(x): cast_input(x, *wanted) for x, wanted in zip(given, self._dtypes, strict=False)}
        if not self._warned_of_move and any(each.device != self.device for each in sample.tensors):
            self._warned_of_move = True
            warn(f"an input is not on {self.device}, and is copied there in every call")
        fitted = [cast.get(id(each), each).to(self.device) for each in sample.tensors]
        moved = [(old, new, _version(new)) for old, new in zip(sample.tensors, fitted, strict=True) if new is not old]
        if not moved:
            return self._run(*args, **kwargs)
        own_args, own_kwargs = sample.call(fitted)
        structures = {"": sample.structure}
        returned = observe(lambda: self._run(*own_args, **own_kwargs), structures, {"": (own_args, own_kwargs)})
        for old, new, version in moved:
            if _version(new) != version:
                old.copy_(new)
        return returned.make(structures, {"": (args, kwargs)}) if type(returned) is Assignments else returned

    @contextlib.contextmanager
    def _model(self, work: str) -> Iterator[torch.nn.Module]:
        """Yields the copy of the model that calls run. `work` names what needs it, for the error if there is none."""
        if not isinstance(self._run, AcceleratedCopy):
            raise UnsupportedError(f"{work} needs a module, and this was compiled from a function")
        with self._run.changing() as model:
            yield model

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:
            with self._model("state_dict") as model:
                model.state_dict(destination=destination, prefix=prefix)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, _: Any, __: bool, missing: list[str], unexpected: list[str], ___: Any
    ) -> None:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        require_own(self._agreement.loans)
        with self._model("load_state_dict") as model:
            outcome = model.load_state_dict(given, strict=False)
        missing += [prefix + key for key in outcome.missing_keys]
        unexpected += [prefix + key for key in outcome.unexpected_keys]

    def _is_the_models(self, name: str) -> bool:
        run = vars(self).get("_run")
        return isinstance(run, AcceleratedCopy) and not name.startswith("_") and run.has_attribute(name)

    def __getattr__(self, name: str) -> Any:
        if not self._is_the_models(name):
            return super().__getattr__(name)
        with self._model(name) as model:
            return getattr(model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or not self._is_the_models(name):
            return super().__setattr__(name, value)
        require_own(self._agreement.loans, name)
        with self._model(name) as model:
            setattr(model, name, value.to(self.device) if isinstance(value, torch.Tensor) else value)

    def _parts(self) -> list[tuple[str, CompiledModule]]:
        """Returns the compiled module of each part, with its path, in the report's order."""
        if not isinstance(self._run, AcceleratedCopy):
            return [("", each) for each in self._context.modules]
        return [(part.path, built.engine.module) for part, built in self._run.parts.built() if built.engine]

    def warmup(self) -> "PartialModule":
        for _, fast in self._parts():
            fast.warmup()
        return self

    def _times(self) -> list[LayerTime]:
        times, first = [], 0
        for path, fast in self._parts():
            for each in fast.profile().times:
                modules = [joined_path(path, module) for module in each.modules or [""]]
                times.append(dataclasses.replace(each, engine=first + each.engine, modules=modules))
            first += len(fast.report.engines)
        self._context.report.times = times
        return times

    def _write(self, writer: Writer, portable: bool) -> dict[str, Any]:
        with self._model("saving what was compiled in parts"):
            return write_parts(self._run.parts, writer, portable)

    def _shipped(self, participle: str) -> NoReturn:
        """Raises UnsupportedError, since a module compiled in parts cannot be pickled, traced or copied."""
        raise UnsupportedError(
            f"this module cannot be {participle}, because part of it is the model's own Python "
            f"({self.report.fallbacks[0]}). Ship it with trtcore.save, and trtcore.load(path, into=model)."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        self._shipped("copied")


def _version(tensor: torch.Tensor) -> object:
    """Returns a value that differs from an earlier one if the tensor may have been written to since."""
    return object() if tensor.is_inference() else tensor._version


def compile_in_parts(
    model_call: ModelCall, options: Options, step: Step, refusal: Exception, explaining: bool = False
) -> PartialModule:
    """Compiles the parts of a model that the examples reach. `refusal` is why it was not captured whole."""
    location = locate(options.device, options.executor, model_call.device)
    context = PartsContext(options, Report(location.executor, _tensorrt.find().name), step, explaining)
    model, function = model_call.flat.model, model_call.flat._function
    name = getattr(function, "__qualname__", None) or f"{type(model or function).__name__}.forward"
    context.leave_in_python(name, "", refusal)

    space = model_call.space
    ends = [{each.name: getattr(each, end) for each in space.symbols} for end in ("low", "high") if space.symbols]
    calls = [
        model_call.flat.form.unflatten(model_call.examples(at, location.device)) for at in space.optimal_points() + ends
    ]
    run: Callable[..., Any]
    agreement = Agreement()
    if model is None:
        run = _through_dynamo(context, location, model_call, calls)
    else:
        if isinstance(refusal, StateError):
            require_movable(model_call.flat.target, location.device)
        loans = require_copies_alike(model_call, space.optimal_points()[0])
        target = private_copy(model_call.flat.target, parameters=True, move=(model_call.device, location.device))
        model = (target if function is None else target.__self__).to(location.device)
        agreement = Agreement(loans, model_call.flat.target, target)
        run = AcceleratedCopy(context, model, target)
        run.prepare(calls, model_call.flat.callbacks())
    context.step = log.info
    context.tally.warn(but=[] if model is None else [path for path, _ in model.named_modules(remove_duplicate=False)])

    fast = PartialModule(model_call, context, location, run, agreement)
    if not fast.report.engines and not explaining:
        warn(f"no part of the model was compiled, so it all runs in PyTorch: {context.report.fallbacks[0]}")
    elif not explaining:
        warn_of_reference_executor(options, location)
        if isinstance(run, AcceleratedCopy):
            run.parts.warn_of_work_outside()
    return fast


def _through_dynamo(
    context: PartsContext, location: Location, model_call: ModelCall, calls: Sequence[tuple[Any, Any]]
) -> Callable[..., Any]:
    """Compiles a function with torch.compile, which divides it at graph breaks, since it has no submodules."""
    function = model_call.flat.target
    run = torch.compile(function, backend=functools.partial(DynamoGraph, context, location))
    for call in calls:
        state = model_call.flat.snapshot()
        with torch.no_grad(), leaving_no_trace(state) as watch:
            args, kwargs = mapped(
                call, lambda each: with_attributes(each.clone(), each) if torch.is_tensor(each) else each
            )
            try:
                with trial_run(), watch:
                    function(*args, **kwargs)
            except Exception as error:
                raise failed_on_examples(error, Sample.of(args, kwargs).tensors) from error
            # Dynamo compiles nothing under the watch, so it runs outside. The watch already knows what to undo.
            watch.undo()
            state.restore_objects()
            with _tracing.lock, without_rewinding():
                try:
                    run(*call[0], **call[1])
                except internals.DynamoTracingError as error:
                    raise UnsupportedError(
                        f"neither torch.export nor torch.compile can trace this function ({first_line(error)}). "
                        "Make it an nn.Module, whose submodules are then compiled, or compile only a part of it."
                    ) from error
    return run
