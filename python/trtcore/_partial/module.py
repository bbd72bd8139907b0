"""`compile` for a model that torch.export cannot capture whole."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from trtcore import _tensorrt, _tracing
from trtcore._build.maker import warn_of_reference_executor
from trtcore._capture.model import Subject
from trtcore._errors import InputError, UnsupportedError, warn
from trtcore._isolation import private_copy
from trtcore._module import CompiledModule
from trtcore._options import Options, place
from trtcore._partial.adaptive import Job, Sample
from trtcore._partial.dynamo import Graph
from trtcore._partial.submodules import ModuleTree
from trtcore._progress import Step, log
from trtcore._report import LayerTime, Report
from trtcore._runtime.signature import Signature


class PartialModule(CompiledModule):
    """Runs the model's own Python around engines. It takes any call that the model takes."""

    def __init__(self, subject: Subject, job: Job, run: Callable[..., Any]) -> None:
        torch.nn.Module.__init__(self)
        self.report = job.report
        self._run = run
        self._job = job
        self._form = subject.flat.form
        self._entry = Signature(subject.space.bindings, symbols=subject.space.symbols).text(job.placement)
        self._dtypes = [spec.dtype for spec in subject.space.specs]
        self._cast_inputs = job.options.cast_inputs
        self._device = job.placement.device
        self._warned_of_move = False
        for name, value in (subject.attributes() | {"device": self._device}).items():
            setattr(self, name, value)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch._C._is_tracing() or _tracing.is_exporting_here():
            self._shipped_programs("traced or exported")
        args, kwargs = self._fitted(args, kwargs)
        with torch.no_grad():
            return self._run(*args, **kwargs)

    def _fitted(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The call on the engines' device. The model gets the caller's own containers unless a tensor has to change."""
        sample = Sample.of(args, kwargs)
        dtypes = {}
        if self._cast_inputs:
            dtypes = dict(zip(map(id, self._form.flatten(args, kwargs)), self._dtypes, strict=True))
        if not self._warned_of_move and any(each.device != self._device for each in sample.tensors):
            self._warned_of_move = True
            warn(f"an input is not on {self._device}, and is copied there in every call")
        fitted = [each.to(self._device, dtypes.get(id(each), each.dtype)) for each in sample.tensors]
        same = all(new is old for new, old in zip(fitted, sample.tensors, strict=True))
        return (args, kwargs) if same else sample.call(fitted)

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
    calls = [subject.flat.form.unflatten(space.examples(at, placement.device)) for at in space.optimal_points() + ends]
    run: Callable[..., Any]
    if model is None:
        run = _through_dynamo(job, function, calls)
    else:
        model = private_copy(model, parameters=True).to(placement.device)
        run = ModuleTree(job, model, model if function is None else getattr(model, function.__name__))
        run.prepare(calls)
    job.step = log.info
    job.tally.warn(but=[] if model is None else [path for path, _ in model.named_modules(remove_duplicate=False)])

    if not job.report.engines and not explaining:
        warn(f"no part of the model was compiled, so it all runs in PyTorch: {job.report.fallbacks[0]}")
    elif not explaining:
        warn_of_reference_executor(options, placement)
    return PartialModule(subject, job, run)


def _through_dynamo(job: Job, function: Any, calls: Sequence[tuple[Any, Any]]) -> Callable[..., Any]:
    """A function has no submodules to divide it by, so torch.compile divides it at its graph breaks."""
    run = torch.compile(function, backend=functools.partial(Graph, job))
    with torch.no_grad():
        for args, kwargs in calls:
            try:
                function(*args, **kwargs)
            except Exception as error:
                raise InputError(
                    f"the model itself fails on the example inputs: {type(error).__name__}: {error}"
                ) from error
            run(*args, **kwargs)
    return run
