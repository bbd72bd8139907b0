"""`compile` for a model that torch.export cannot capture whole."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch

from trtcore import _tensorrt, _tracing
from trtcore._assignments import Assignments, observe
from trtcore._build.maker import warn_of_reference_executor
from trtcore._capture.model import Subject
from trtcore._dtypes import torch_dtype
from trtcore._errors import InputError, UnsupportedError, first_line, warn
from trtcore._gradients import refusing_gradients
from trtcore._isolation import private_copy
from trtcore._module import CompiledModule
from trtcore._options import Options, place
from trtcore._partial.adaptive import Job, Sample
from trtcore._partial.dynamo import Graph
from trtcore._partial.submodules import ModuleTree
from trtcore._progress import Step, log
from trtcore._report import LayerTime, Report
from trtcore._runtime.casting import cast_input
from trtcore._runtime.signature import Signature
from trtcore._state.watch import leaving_no_trace, trial_run
from trtcore._structure import mapped


class PartialModule(CompiledModule):
    """Runs the model's own Python around engines. It takes any call that the model takes."""

    def __init__(self, subject: Subject, job: Job, run: Callable[..., Any]) -> None:
        torch.nn.Module.__init__(self)
        self.report = job.report
        self._job = job
        self._form = subject.flat.form
        self._entry = Signature(subject.space.bindings, symbols=subject.space.symbols).text(job.placement)
        self._dtypes = [(torch_dtype(each.dtype), each.name) for each in subject.space.bindings]
        self._cast_inputs = job.options.cast_inputs
        self._device = job.placement.device
        self._warned_of_move = False
        for name, value in (subject.attributes() | {"device": self._device}).items():
            setattr(self, name, value)
        self.eval()
        self._run = run

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch._C._is_tracing() or _tracing.is_exporting_here():
            self._shipped_programs("traced or exported")
        sample = Sample.of(args, kwargs)
        call = functools.partial(self._call_fitted, sample, args, kwargs)
        if torch.is_grad_enabled() and any(each.requires_grad for each in sample.tensors):
            return refusing_gradients(call, sample.tensors)
        with torch.no_grad():
            return call()

    def _call_fitted(self, sample: Sample, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Makes the call on the engines' device, and with the caller's own containers unless a tensor has to change."""
        given = self._form.flatten(args, kwargs) if self._cast_inputs else ()
        cast = {id(x): cast_input(x, *wanted) for x, wanted in zip(given, self._dtypes, strict=False)}
        if not self._warned_of_move and any(each.device != self._device for each in sample.tensors):
            self._warned_of_move = True
            warn(f"an input is not on {self._device}, and is copied there in every call")
        fitted = [cast.get(id(each), each).to(self._device) for each in sample.tensors]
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
        """The copy of the model that calls run."""
        if not isinstance(self._run, ModuleTree):
            raise UnsupportedError(f"{work} needs a module, and this was compiled from a function")
        with self._run.changing() as model:
            yield model

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not keep_vars:
            with self._model("state_dict") as model:
                model.state_dict(destination=destination, prefix=prefix)

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: Any, prefix: str, _: Any, __: bool, missing: list[str], unexpected: list[str], ___: Any
    ) -> None:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        with self._model("load_state_dict") as model:
            outcome = model.load_state_dict(given, strict=False)
        missing += [prefix + key for key in outcome.missing_keys]
        unexpected += [prefix + key for key in outcome.unexpected_keys]

    def _is_the_models(self, name: str) -> bool:
        run = vars(self).get("_run")
        return isinstance(run, ModuleTree) and not name.startswith("_") and run.has_attribute(name)

    def __getattr__(self, name: str) -> Any:
        if not self._is_the_models(name):
            return super().__getattr__(name)
        with self._model(name) as model:
            return getattr(model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or not self._is_the_models(name):
            return super().__setattr__(name, value)
        with self._model(name) as model:
            setattr(model, name, value.to(self._device) if isinstance(value, torch.Tensor) else value)

    def warmup(self) -> "PartialModule":
        if isinstance(self._run, ModuleTree):
            self._run.warm_up()
        return self

    def _times(self) -> list[LayerTime]:
        return self._job.times()

    def _shipped_programs(self, participle: str) -> NoReturn:
        raise UnsupportedError(
            f"this module cannot be {participle}, because part of it is the model's own Python "
            f"({self.report.fallbacks[0]}). Compile the submodules that its report lists, and save those."
        )

    def __prepare_scriptable__(self) -> NoReturn:
        self._shipped_programs("scripted")

    def __getstate__(self) -> NoReturn:
        self._shipped_programs("pickled")

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        self._shipped_programs("copied")


def _version(tensor: torch.Tensor) -> object:
    """It differs once the tensor may have been written to."""
    return object() if tensor.is_inference() else tensor._version


def compile_in_parts(
    subject: Subject, options: Options, step: Step, refusal: Exception, explaining: bool = False
) -> PartialModule:
    """`refusal` is why the whole model was not captured."""
    if not options.fallback and not explaining:
        raise refusal
    placement = place(options.device, options.executor, subject.device)
    job = Job(options, placement, Report(placement.executor, _tensorrt.find().name), step, explaining)
    model, function = subject.flat.model, subject.flat._function
    name = getattr(function, "__qualname__", None) or f"{type(model or function).__name__}.forward"
    job.leave_in_python(name, "", refusal)

    space = subject.space
    ends = [{each.name: getattr(each, end) for each in space.symbols} for end in ("low", "high") if space.symbols]
    calls = [
        subject.flat.form.unflatten(subject.examples(at, placement.device)) for at in space.optimal_points() + ends
    ]
    run: Callable[..., Any]
    if model is None:
        run = _through_dynamo(job, subject, calls)
    else:
        target = private_copy(subject.flat.target, parameters=True, move=(subject.device, placement.device))
        model = (target if function is None else target.__self__).to(placement.device)
        run = ModuleTree(job, model, target)
        run.prepare(calls)
    job.step = log.info
    job.tally.warn(but=[] if model is None else [path for path, _ in model.named_modules(remove_duplicate=False)])

    if not job.report.engines and not explaining:
        warn(f"no part of the model was compiled, so it all runs in PyTorch: {job.report.fallbacks[0]}")
    elif not explaining:
        warn_of_reference_executor(options, placement)
    return PartialModule(subject, job, run)


def _through_dynamo(job: Job, subject: Subject, calls: Sequence[tuple[Any, Any]]) -> Callable[..., Any]:
    """A function has no submodules to divide it by, so torch.compile divides it at its graph breaks."""
    function = subject.flat.target
    run = torch.compile(function, backend=functools.partial(Graph, job))
    for call in calls:
        state = subject.flat.snapshot()
        with torch.no_grad(), leaving_no_trace(state) as watch:
            args, kwargs = mapped(call, lambda each: each.clone() if isinstance(each, torch.Tensor) else each)
            try:
                with trial_run(), watch:
                    function(*args, **kwargs)
            except Exception as error:
                raise InputError(f"the model itself fails on the example inputs: {first_line(error)}") from error
            # Dynamo compiles nothing under the watch, which by now knows what a call writes to.
            watch.undo()
            state.restore_objects()
            run(*call[0], **call[1])
    return run
