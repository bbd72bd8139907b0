"""Replaces a TorchScript model, which torch.export does not accept, by an ordinary module that mirrors it."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any

import torch

from trtcore._base import torch_internals as internals
from trtcore._base import tracing as _tracing
from trtcore._frontends.pytorch.torchscript.interpreter import interpret


class _Mirror(torch.nn.Module):
    """An ordinary module that mirrors a ScriptModule's submodules and shares its tensors.

    It also has copies of the ScriptModule's other attributes that are in `names`.
    """

    def __init__(self, script: Any, names: Set[str]) -> None:
        super().__init__()
        # It is kept in a tuple, where export does not look for submodules.
        self._script = (script,)
        if not isinstance(script, torch.jit.ScriptModule):
            return
        self.training = getattr(script, "training", False)
        for name, child in script._modules.items():
            self._modules[name] = _Mirror(child, names)
        for name, parameter in script._parameters.items():
            # A loaded module has plain tensors here.
            self._parameters[name] = None if parameter is None else torch.nn.Parameter(parameter.detach(), False)
        self._buffers.update(script._buffers.items())
        for name in names - {*self._modules, *self._parameters, *self._buffers}:
            if script._c.hasattr(name):
                vars(self)[name] = script._c.getattr(name)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_script" not in vars(self):
                raise
            return getattr(self._script[0], name)

    def forward(self, path: Sequence[str], work: Callable[[], Any]) -> Any:
        return self.within(path, work)

    def within(self, path: Sequence[str], work: Callable[[], Any]) -> Any:
        """Runs `work` inside calls of the submodules on the path, so that reports and `run_in_torch` see them."""
        child = self._modules.get(path[0]) if path else None
        return work() if child is None else child(path[1:], work)


def mirrored(model: Any) -> Any:
    """Returns a model that shares this one's tensors and has mirrors in place of its TorchScript parts.

    A model that holds no TorchScript is returned as it is.
    """
    if isinstance(model, torch.jit.ScriptFunction | torch.jit.ScriptModule):
        return (
            _mirror(model) if isinstance(model, torch.jit.ScriptFunction) or model._c._has_method("forward") else model
        )
    if not isinstance(model, torch.nn.Module) or not any(
        isinstance(m, torch.jit.ScriptModule) for m in model.modules()
    ):
        return model
    clone = copy.copy(model)
    clone._modules = {name: mirrored(child) for name, child in model._modules.items()}
    return clone


def _mirror(script: Any) -> torch.nn.Module:
    """Returns the mirror of one ScriptModule or ScriptFunction.

    Under export the mirror interprets the model's graph. Otherwise it calls the model, unless that could change it.
    """
    graph = script.inlined_graph
    names = {node.s("name") for node in _nodes(graph) if node.kind() in ("prim::GetAttr", "prim::SetAttr")}
    has_state = _may_change_attributes(graph)
    is_module = isinstance(script, torch.jit.ScriptModule)
    schema = (script.forward if is_module else script).schema
    signature = inspect.Signature([_parameter(each) for each in schema.arguments[is_module:]])

    def forward(self: _Mirror, /, *args: Any, **kwargs: Any) -> Any:
        (model,) = self._script
        if not has_state and not _tracing.is_exporting_here():
            with torch.jit.optimized_execution(False):
                return model(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return interpret(model, [self] * is_module + list(bound.arguments.values()), self.within)

    own = inspect.Parameter("_module", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = signature.replace(parameters=[own, *signature.parameters.values()])  # type: ignore[attr-defined]
    return type(getattr(script, "original_name", "ScriptFunction"), (_Mirror,), {"forward": forward})(script, names)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _may_change_attributes(graph: Any) -> bool:
    """Returns whether the graph assigns to an attribute, or writes to something that may be a part of one."""
    held: set[int] = set()
    for node in _nodes(graph):
        schema = None if node.schema() == "(no schema)" else internals.parse_schema(node.schema())
        reads = [each.unique() in held for each in node.inputs()]
        arguments = zip(reads, schema.arguments if schema else (), strict=False)
        if node.kind() == "prim::SetAttr" or any(is_held and each.is_write for is_held, each in arguments):
            return True
        passes_on = schema is None or any(each.alias_info is not None for each in schema.returns)
        if node.kind() in ("prim::GetAttr", "prim::If", "prim::Loop") or (passes_on and any(reads)):
            held.update(each.unique() for each in node.outputs())
    return False


def _parameter(argument: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if argument.kwarg_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    return inspect.Parameter(argument.name.replace(".", "_"), kind, default=default)
