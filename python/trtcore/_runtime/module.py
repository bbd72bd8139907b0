"""`CompiledModule`, the result of `compile`."""

import atexit
import contextlib
import copy
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from trtcore._base import torch_internals as internals
from trtcore._base import tracing as _tracing
from trtcore._base.errors import Error, InputError, UnsupportedError, naming_errors, restored, restoring, warn
from trtcore._runtime import shutdown
from trtcore._runtime.contents import Contents
from trtcore._runtime.encoding.graphs import Tensors, decode_graph, encode_graph
from trtcore._runtime.gradients import in_forward_mode, refuse_tangents, refusing_gradients, refusing_in_graph
from trtcore._runtime.module_state import StatefulModule
from trtcore._runtime.pretrained import NotPretrained
from trtcore._runtime.profiling import layer_times
from trtcore._runtime.program import Program, describe_tensors
from trtcore._runtime.torchscript.scripting import scriptable, traced_call
from trtcore._spec.assignments import Assignments, require_none
from trtcore._spec.options import Location
from trtcore._spec.report import LayerTime, Report
from trtcore._spec.signature import located, parsed
from trtcore._spec.structure import Leaf, rebuild

_NOT_PICKLED = ("_signed_forward", "_contents")
# About what it takes to launch one engine and the operators after it, and to copy their tensors.
_STEP_MILLISECONDS = 0.03
# Held while programs are added or replaced.
_changing = threading.Lock()
_is_tracing, _is_compiling = internals.is_tracing, torch.compiler.is_compiling
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled, _any_requires_grad = torch.is_grad_enabled, internals.any_requires_grad


def _call(module: "CompiledModule", /, *args: Any, **kwargs: Any) -> Any:
    if shutdown.begun:
        shutdown.dismiss_daemon()
    contents = module._contents
    tensors = contents.form.flatten(args, kwargs)
    try:
        if _is_compiling() and _tracing.in_this_thread():
            return _exported_call(module, list(tensors))
        if _is_tracing():
            return traced_call(contents.signature, module._shipped("traced").programs, module._home, list(tensors))
        if in_forward_mode():
            refuse_tangents(tensors)
        if _is_grad_enabled() and _any_requires_grad(*tensors):
            returned = refusing_gradients(functools.partial(call_flat, module, tensors), tensors)
        else:
            program = contents.only or program_for(module, tensors)
            results = program.run(tensors)
            if program.outgrown:
                make_room(module, program, tensors)
            if type(program.result) is Leaf:
                return results[0]
            returned = rebuild(program.result, iter(results))
        return contents.form.assign(returned, args, kwargs) if type(returned) is Assignments else returned
    except RuntimeError as error:
        original = restored(error)
        if original is error:
            raise
    if isinstance(original, InputError):
        # The declared ranges and named axes explain a wrong shape better than the guards of one capture.
        with restoring():
            contents.signature.check(describe_tensors(tensors))
    raise original


def _exported_call(module: "CompiledModule", tensors: list[torch.Tensor]) -> Any:
    """Makes a call while PyTorch exports or compiles the module.

    An exported graph has no branches, so it gets only the program for its example's sizes.
    """
    program = module._contents.only or program_for(module, tensors)
    return rebuild(require_none(program.result), iter(refusing_in_graph(program.graph(*tensors), tensors)))


def contents_of(module: "CompiledModule") -> Contents:
    """Returns the contents that a module holds at this moment."""
    return module._contents


def shipped_contents(module: "CompiledModule", participle: str) -> Contents:
    """Returns the contents with which a module is saved or exported, having compiled the sizes that were waiting.

    It raises if the module cannot be, and warns if the copy will accept fewer sizes. `participle` is the word for those
    messages, such as "saved".
    """
    if module._contents.captures_late:
        with _tracing.lock, _changing, _rebuilding("compiling for the remaining sizes"):
            if (contents := module._contents).rebuilder and contents.captures_late:
                module._hold(contents.rebuilder.with_all_sizes(contents))
    return module._shipped(participle)


def stepwise(contents: Contents) -> Contents:
    """Returns the contents for a runtime that launches each step by itself, as TorchScript does.

    Placement was measured with the whole call in one CUDA graph. Without that, it may cost more than it saves.
    """
    report = contents.report
    saved = sum(each.tensorrt_milliseconds - each.milliseconds for each in report.placements)
    if contents.rebuilder is None or not report.placements or saved > _STEP_MILLISECONDS * len(report.engines):
        return contents
    with _tracing.lock, _rebuilding("building one engine"):
        return contents.rebuilder.unplaced(contents)


def program_for(module: "CompiledModule", tensors: Sequence[torch.Tensor]) -> Program:
    """Returns the module's program for these tensors, and compiles it first if their sizes are captured late."""
    if (program := module._contents.program_for(tensors)) is None and module._contents.captures_late:
        with _tracing.lock, _changing, _rebuilding("compiling for new sizes"):
            if (contents := module._contents).rebuilder and contents.program_for(tensors) is None:
                module._hold(contents.rebuilder.with_sizes(contents, tensors))
            program = module._contents.program_for(tensors)
    if program is None:
        raise InputError(
            f"the model was not captured for the shapes {[shape for _, shape in describe_tensors(tensors)]}, although "
            "they are within its range. Use other sizes, or compile again with these as opt_shape."
        )
    return program


def call_flat(module: "CompiledModule", tensors: Sequence[torch.Tensor]) -> Any:
    """Calls a module with flat tensors. Assignments to arguments are returned in the result, and are not made."""
    with restoring():
        program = module._contents.only or program_for(module, tensors)
        results = program.run(tensors)
        if program.outgrown:
            make_room(module, program, tensors)
        return rebuild(program.result, iter(results))


def make_room(module: "CompiledModule", program: Program, tensors: Sequence[torch.Tensor] | None) -> None:
    """Widens the ranges that a call has passed, with these tensors if they are known.

    Other threads do not wait for that, since PyTorch answers them meanwhile.
    """
    sizes = program.outgrown.copy()
    program.outgrown.clear()
    if module._contents.rebuilder is None:
        warn(
            "a size that depends on data is past the range of its engine, so PyTorch runs that part of such calls. "
            "Call the module with the largest inputs that you expect before you save it."
        )
    elif sizes and program.may_grow and _changing.acquire(blocking=False):
        try:
            if (contents := module._contents).rebuilder and program in contents.programs:
                with _rebuilding("widening a range"), torch.autocast(module.device.type, enabled=False):
                    module._hold(contents.rebuilder.with_room(contents, program, sizes, tensors))
        except (Error, torch.OutOfMemoryError) as error:
            program.may_grow = False
            warn(f"a size that depends on data has passed its range, so PyTorch runs that part of such calls: {error}")
        finally:
            _changing.release()


@contextlib.contextmanager
def _rebuilding(work: str) -> Iterator[None]:
    with naming_errors(work), torch.inference_mode(False), torch.no_grad():
        yield


# This runs before the C++ module's exit hook, which releases the engines.
atexit.register(shutdown.wait_for_calls, _call.__code__)


class _Forward:
    """The descriptor for `forward`, which binds `_call` as a method that has the model's own signature.

    torch.export binds arguments to that signature. Storing a bound method in the module would do the same, but its
    reference cycle would delay freeing the engines.
    """

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any]:
        if module is None:
            return _call
        if _is_dynamo_compiling():  # Dynamo cannot trace the creation of a method
            return functools.partial(_call, module)
        return types.MethodType(module._signed_forward, module)


class CompiledModule(NotPretrained, StatefulModule):
    """A compiled model, which is called like the original and runs it through TensorRT engines.

    `trtcore.compile` and `trtcore.load` return one. A call takes the model's arguments and returns results of the same
    structure, as new tensors on `device` without gradients. A call that does not fit raises InputError. Any thread may
    make a call, which runs on the current CUDA stream.

    `report` says what was compiled. The device and dtypes are fixed, so `.to()`, `.cuda()` and `.half()` have no
    effect.
    """

    __module__ = "trtcore"
    # The attributes besides `device` that pipelines read from a model. Saved files keep them.
    ATTRIBUTES = ("dtype", "config")

    device: torch.device
    _home: torch.Tensor

    def __init__(self, contents: Contents, attributes: Mapping[str, Any]) -> None:
        super().__init__()
        self._hold(contents)
        vars(self).update(attributes)
        # In a file that PyTorch wrote, `map_location` moves this byte, and the engines follow it.
        self.register_buffer("_home", torch.empty(1, dtype=torch.uint8, device=self.device), persistent=False)
        self.eval()

    def _hold(self, contents: Contents) -> None:
        # PyTorch's tracers find the programs' tensors only through registered submodules.
        self._programs = torch.nn.ModuleList(contents.programs).eval()
        self._contents = contents

    @property
    def report(self) -> Report:
        """The report of what was compiled into engines, and what was not."""
        return self._contents.report

    @functools.cached_property
    def _signed_forward(self) -> Callable[..., Any]:
        function: Any = types.FunctionType(_call.__code__, _call.__globals__)
        function.__signature__ = self._contents.form.signature()
        return function

    forward = _Forward()

    def warmup(self) -> "CompiledModule":
        """Loads every engine and compiles its kernels now, so that the first real call is fast. Returns the module."""
        for program in self._contents.programs:
            program.warm_up()
        return self

    def profile(self) -> Report:
        """Times each layer of the engines at their optimal shapes, and returns `report` with `times` filled in.

        It needs TensorRT on a GPU.
        """
        if self.report.executor != "tensorrt":
            raise UnsupportedError("times are those of TensorRT on a GPU, and this module uses the reference executor")
        with restoring():
            self.report.times = self._times()
        return self.report

    def _times(self) -> list[LayerTime]:
        engines = enumerate(self._contents.engines())
        return [time for at, (plan, text) in engines for time in layer_times(plan, text, at, self.report.operations)]

    def update_weights(self, state_dict: Mapping[str, torch.Tensor], *, refit: bool = False) -> "CompiledModule":
        """Replaces all or some of the model's weights, and returns the module.

        `state_dict` holds the new values under the model's own keys. `refit` makes this update slower and later ones
        faster. Other threads may call the module meanwhile, and after an error it is as it was. docs/weights.md has the
        rules.
        """
        given = self._rebuilder_for("update_weights").weights.checked(state_dict)
        with _changing, _rebuilding("updating weights"):
            rebuilder = self._rebuilder_for("update_weights")
            if refit or not given or not given.keys() <= rebuilder.state.keys():
                self._hold(rebuilder.with_weights(self._contents, given, refit))
            self._set_state(given)
        return self

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raises UnsupportedError, since generating text needs `trtcore.compile_generator`."""
        raise UnsupportedError(
            "this module is one call of the model. To generate text through engines, use "
            "trtcore.compile_generator(model, max_length=1024).generate(...)."
        )

    def _shipped(self, participle: str) -> Contents:
        if (contents := self._contents).captures_late:
            warn(
                f"this module captures some sizes of its range when they are first used, which the {participle} one "
                "cannot. Call it with every size that you need beforehand."
            )
        return contents

    def __prepare_scriptable__(self) -> torch.nn.Module:
        contents = stepwise(shipped_contents(self, "scripted"))
        return scriptable(contents.form, contents.signature, contents.programs, self._home)

    def __getstate__(self) -> dict[str, Any]:
        return self._state(shipped_contents(self, "pickled"))

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        state = self._state(contents := self._contents)
        state["_rebuilder"] = contents.rebuilder
        # Plans never change, so the copy shares them.
        memo.update({id(tensor): tensor for role, tensor in state["_tensors"] if role == "plan"})
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(state, memo))
        return clone

    def _state(self, contents: Contents) -> dict[str, Any]:
        """Returns the state to pickle. Its keys are part of a file format, and must not change.

        FX pickles a graph by tracing it again, which loses operators and types, so graphs are encoded as in an archive.
        """
        tensors = Tensors()
        listed = [(encode_graph(each.graph, tensors), each.signature.text(), each.result) for each in contents.programs]
        modules = {name: module for name, module in self._modules.items() if name != "_programs"}
        state = {name: value for name, value in super().__getstate__().items() if name not in _NOT_PICKLED}
        state |= {"_form": contents.form, "_entry": contents.signature.text(), "report": contents.report}
        return state | {"_modules": modules, "_listed": listed, "_tensors": tensors.items}

    def __setstate__(self, state: dict[str, Any]) -> None:
        form, entry, report, listed, roles = map(state.pop, ("_form", "_entry", "report", "_listed", "_tensors"))
        rebuilder = state.pop("_rebuilder", None)
        super().__setstate__(state)
        device = self._home.device
        if device.type != self.device.type:
            report = dataclasses.replace(report, executor="reference" if device.type == "cpu" else "tensorrt")
        self.device, location = device, Location(device, report.executor)
        tensors = [tensor.to(device if role == "value" else "cpu") for role, tensor in roles]
        programs = tuple(
            Program(decode_graph(graph, tensors, location), located(parsed(text), location), result)
            for graph, text, result in listed
        )
        self._hold(Contents(form, located(parsed(entry), location), programs, report, rebuilder))

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "CompiledModule":
        return self

    def __repr__(self) -> str:
        return f"CompiledModule({str(self.report).splitlines()[0]})"
