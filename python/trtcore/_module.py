"""`CompiledModule`, the result of `compile`."""

import atexit
import copy
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from trtcore import _tracing
from trtcore._assignments import Assignments, require_none
from trtcore._call import CallForm
from trtcore._errors import InputError, UnsupportedError, naming_errors, restored, restoring, warn
from trtcore._files.graphs import Tensors, decode_graph, encode_graph
from trtcore._files.pretrained import NotPretrained
from trtcore._gradients import refusing_gradients
from trtcore._module_state import StatefulModule
from trtcore._options import Placement
from trtcore._report import LayerTime, Report
from trtcore._runtime import shutdown
from trtcore._runtime.profiling import layer_times
from trtcore._runtime.program import Program, describe_tensors
from trtcore._runtime.signature import moved, parsed
from trtcore._structure import Leaf, rebuild
from trtcore._torchscript.module import scriptable, traced_call

# Held while programs are added or replaced.
_changing = threading.Lock()
_is_tracing, _is_compiling = torch._C._is_tracing, torch.compiler.is_compiling
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled, _any_requires_grad = torch.is_grad_enabled, torch._C._any_requires_grad


def _call(module: "CompiledModule", /, *args: Any, **kwargs: Any) -> Any:
    if shutdown.begun:
        shutdown.dismiss_daemon()
    tensors = module._form.flatten(args, kwargs)
    try:
        if _is_compiling() and _tracing.in_this_thread():
            return module._exported_call(list(tensors))
        if _is_tracing():
            return traced_call(module._entry, module._shipped_programs("traced"), module._home, list(tensors))
        if _is_grad_enabled() and _any_requires_grad(*tensors):
            returned = refusing_gradients(functools.partial(module._call_flat, tensors), tensors)
        else:
            program = module._only or module._program_for(tensors)
            results = program.run(tensors)
            if type(program.result) is Leaf:
                return results[0]
            returned = rebuild(program.result, iter(results))
        return module._form.assign(returned, args, kwargs) if type(returned) is Assignments else returned
    except RuntimeError as error:
        original = restored(error)
        if original is error:
            raise
    if isinstance(original, InputError):
        # The stated ranges and ties explain a wrong shape better than the guards of one capture.
        with restoring():
            parsed(module._entry).check(describe_tensors(tensors))
    raise original


# It runs before the hook of the C++ module, which releases the engines.
atexit.register(shutdown.wait_for_calls, _call.__code__)


class _Forward:
    """`_call` as a method that shows `inspect` the model's signature, to which torch.export binds arguments.

    A bound method kept in the module would do so too, but its cycle would delay the freeing of the engines.
    """

    def __get__(self, module: Any, owner: type | None = None) -> Callable[..., Any]:
        if module is None:
            return _call
        if _is_dynamo_compiling():  # which cannot trace the making of a method
            return functools.partial(_call, module)
        return types.MethodType(module._signed_forward, module)


class CompiledModule(NotPretrained, StatefulModule):
    """Runs a compiled model. It is called like the original, and `report` says what was compiled.

    Its device and dtypes are fixed, so `.to()`, `.cuda()` and `.half()` leave it as it is.
    """

    __module__ = "trtcore"
    # What pipelines read from a model besides its device. Files keep these.
    ATTRIBUTES = ("dtype", "config")

    device: torch.device
    _home: torch.Tensor
    _only: Program | None

    def __init__(
        self,
        form: CallForm,
        entry: str,
        programs: Sequence[Program],
        report: Report,
        attributes: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.report = report
        self._form = form
        # The signature of the whole stated range, of which each program covers a part.
        self._entry = entry
        for name, value in attributes.items():
            setattr(self, name, value)
        # In a file that PyTorch wrote, `map_location` moves this byte, and the engines follow it.
        self.register_buffer("_home", torch.empty(1, dtype=torch.uint8, device=self.device), persistent=False)
        self._install(programs)
        self.eval()

    def _install(self, programs: Sequence[Program]) -> None:
        self._programs = torch.nn.ModuleList(programs).eval()
        # Kept out of nn.Module's tables, whose lookup is slow.
        self.__dict__["_only"] = programs[0] if len(programs) == 1 and not self._captures_late else None

    @property
    def _captures_late(self) -> bool:
        return self._recipe is not None and self._recipe.subject is not None

    def _take_over(self, other: "CompiledModule", recipe: Any) -> None:
        """A call picks its program once, so it runs wholly on the old ones or wholly on the new."""
        self._recipe, self.report = recipe, dataclasses.replace(other.report, tuning=self.report.tuning)
        self._install(list(other._programs))

    @functools.cached_property
    def _signed_forward(self) -> Callable[..., Any]:
        function: Any = types.FunctionType(_call.__code__, _call.__globals__)
        function.__signature__ = self._form.signature()
        return function

    forward = _Forward()

    def _call_flat(self, tensors: Sequence[torch.Tensor]) -> Any:
        """A call with the flat tensors. Assignments to arguments come back in the result, and are not made."""
        with restoring():
            program = self._only or self._program_for(tensors)
            return rebuild(program.result, iter(program.run(tensors)))

    def _exported_call(self, tensors: list[torch.Tensor]) -> Any:
        """An exported graph has no branches, so it holds the program for its example's sizes."""
        program = self._only or self._program_for(tensors)
        return rebuild(require_none(program.result), iter(program.graph(*tensors)))

    def _program_for(self, tensors: Sequence[torch.Tensor]) -> Program:
        described = describe_tensors(tensors)
        parsed(self._entry).check(described)
        if (program := self._covering(described)) is not None:
            return program
        if not self._captures_late:
            raise InputError(
                f"the model was not captured for the shapes {[shape for _, shape in described]}, although "
                "they are within its range. Use other sizes, or compile again with these as opt_shape."
            )
        with _tracing.lock, _changing:
            if (program := self._covering(described)) is None:
                program = self._recipe.recapture(tensors, self.report)
                self._programs.append(program)
            return program

    def _takes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether some program is for a call like this, whatever the values in its tensors."""
        try:
            return self._covering(describe_tensors(self._form.flatten(args, kwargs))) is not None
        except InputError:
            return False

    def _covering(self, described: list[tuple[str, list[int]]]) -> Any:
        return next((each for each in self._programs if parsed(each.signature).accepts(described)), None)

    def warmup(self) -> "CompiledModule":
        """Loads every engine and compiles its kernels now, so that the first real call is fast."""
        for program in self._programs:
            program.warm_up()
        return self

    def profile(self) -> Report:
        """Times each layer of the engines on the GPU, at their optimal shapes. Gives `report`, now with `times`."""
        if self.report.executor != "tensorrt":
            raise UnsupportedError("times are those of TensorRT on a GPU, and this module uses the reference executor")
        with restoring():
            self.report.times = self._times()
        return self.report

    def _times(self) -> list[LayerTime]:
        engines = enumerate(engine for program in self._programs for engine in program.engines())
        return [time for at, (plan, text) in engines for time in layer_times(plan, text, at, self.report.operations)]

    def update_weights(self, state_dict: Mapping[str, torch.Tensor], *, refit: bool = False) -> "CompiledModule":
        """Takes new values for all or some entries of the model's `state_dict`. Other threads may call meanwhile.

        `refit` makes this update slower and later ones faster. After an error the module is as it was.
        docs/weights.md has the rules.
        """
        given = self._recipe_for("update_weights").weights.checked(state_dict)
        with _changing, naming_errors("updating weights"), torch.inference_mode(False), torch.no_grad():
            if refit or not given or not given.keys() <= self._recipe.state_by_key.keys():
                self._take_over(*self._recipe.updated(given, self._programs, refit))
            self._set_state(given)
        return self

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "this module is one call of the model. To generate text through engines, use "
            "trtcore.compile_generator(model, max_length=1024).generate(...)."
        )

    def _shipped_programs(self, participle: str) -> list[Program]:
        """What every way of saving takes from the module."""
        if self._captures_late:
            warn(
                f"this module captures some sizes of its range when they are first used, which the {participle} one "
                "cannot. Call it with every size that you need beforehand."
            )
        return list(self._programs)

    def __prepare_scriptable__(self) -> torch.nn.Module:
        return scriptable(self._form, self._entry, self._shipped_programs("scripted"), self._home)

    def __getstate__(self) -> dict[str, Any]:
        return self._state(self._shipped_programs("pickled")) | {"_recipe": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        state = self._state(list(self._programs))
        # Plans never change, so the copy shares them.
        memo.update({id(tensor): tensor for role, tensor in state["_tensors"] if role == "plan"})
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(state, memo))
        return clone

    def _state(self, programs: Sequence[Program]) -> dict[str, Any]:
        """FX pickles a graph by tracing it again, which loses operators and types, so graphs go as in a file."""
        tensors = Tensors()
        listed = [(encode_graph(each.graph, tensors), each.signature, each.result) for each in programs]
        modules = {name: module for name, module in self._modules.items() if name != "_programs"}
        state = {name: value for name, value in super().__getstate__().items() if name != "_signed_forward"}
        return state | {"_modules": modules, "_only": None, "_listed": listed, "_tensors": tensors.items}

    def __setstate__(self, state: dict[str, Any]) -> None:
        listed, roles = state.pop("_listed"), state.pop("_tensors")
        super().__setstate__(state)
        device = self._home.device
        if device.type != self.device.type:
            self.report = dataclasses.replace(self.report, executor="reference" if device.type == "cpu" else "tensorrt")
        placement = Placement(device, self.report.executor)
        self.device, self._entry = device, moved(self._entry, placement)
        tensors = [tensor.to(device if role == "value" else "cpu") for role, tensor in roles]
        self._install(
            [
                Program(decode_graph(graph, tensors, placement), moved(signature, placement), result)
                for graph, signature, result in listed
            ]
        )

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> "CompiledModule":
        return self

    def __repr__(self) -> str:
        return f"CompiledModule({str(self.report).splitlines()[0]})"
