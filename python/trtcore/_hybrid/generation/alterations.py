"""Finds how the layers of a model's front differ from those that its config describes, from which a file is loaded."""

from collections.abc import Mapping
from typing import Any

import torch

from trtcore._base.errors import UnsupportedError
from trtcore._frontends.pytorch.state.reachable import ATOMS

# The hooks of these packages only record a result, ask for gradients or move tensors.
_HARMLESS = ("transformers", "accelerate", "peft")
_LISTS = (torch.nn.Sequential, torch.nn.ModuleList)


def alterations(model: Any, described: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns the plain attributes in which the model differs from these layers. Raises if its code differs."""
    layers, found = dict(model.named_modules(remove_duplicate=False)), {}
    for path, expected in described.items():
        outer: Any = layers.get(path)
        own = outer.get_base_layer() if hasattr(outer, "get_base_layer") else outer
        name = f"'{path}'" if path else "the model's forward"
        if type(own) is not type(expected) or (isinstance(expected, _LISTS) and len(own) != len(expected)):
            raise UnsupportedError(f"{name} runs in PyTorch, and is not the layer that the model's config describes")
        if any(_has_added_code(each, model.get_decoder()) for each in ([own] if own is outer else outer.modules())):
            raise UnsupportedError(
                f"{name} runs in PyTorch, and has a hook or a replaced method, which a file cannot hold. Remove that, "
                "and compile the model again."
            )
        values = ((key, vars(own)[key]) for key in _plain_names(expected) if key in _plain_names(own))
        if changed := {key: value for key, value in values if value != vars(expected)[key]}:
            found[path] = changed
    return found


def alter(model: Any, changes: Mapping[str, Mapping[str, Any]]) -> None:
    """Gives a model that was built from a config the attributes that `alterations` returned."""
    for path, layer in model.named_modules(remove_duplicate=False):
        vars(layer).update({key: value for key, value in changes.get(path, {}).items() if key in _plain_names(layer)})


def _plain_names(layer: torch.nn.Module) -> list[str]:
    return [key for key, x in vars(layer).items() if type(x) in ATOMS and key[0] != "_" and key != "name_or_path"]


def _has_added_code(layer: torch.nn.Module, decoder: torch.nn.Module) -> bool:
    code = [each for name, each in vars(layer).items() if callable(each) and callable(getattr(type(layer), name, None))]
    # A front's call ends at the decoder, so the modules around that never return.
    code += [*layer._forward_pre_hooks.values(), *(() if decoder in layer.modules() else layer._forward_hooks.values())]
    homes = (getattr(getattr(each, "func", each), "__globals__", {}).get("__name__", "") for each in code)
    return any(each.partition(".")[0] not in _HARMLESS for each in homes)
