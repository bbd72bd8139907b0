"""Defines a model's front: its own layers that run once for a prompt, before the decoder, such as a vision tower.

A front is a copy of the whole model, in which the weights that engines hold are on the meta device.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from trtcore._base import torch_internals as internals
from trtcore._base.errors import UnsupportedError
from trtcore._frontends.pytorch.isolation import private_copy
from trtcore._hybrid.generation.layout import embedding_of


class _ReachedError(UnsupportedError):
    """Ends the model's `forward` where it calls its decoder. It escapes only if other code makes that call."""

    arguments: dict[str, Any]


class _InEngines(torch.nn.Parameter):
    """A parameter of which a front has only the form. A plain one on the meta device turns a product into garbage."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with internals.DisableTorchFunction():
            if not any(isinstance(x, Tensor) and not x.is_meta for x in internals.tree_leaves((args, kwargs))):
                result = function(*args, **kwargs or {})
                if not any(isinstance(each, Tensor) for each in internals.tree_leaves(result)):
                    return result
        raise UnsupportedError(
            "code that runs before the decoder reads a weight that only the engines have. Give that code its own copy."
        )


def _stop(decoder: Any, args: Any, keywords: dict[str, Any]) -> NoReturn:
    reached = _ReachedError("this model's generate calls its decoder by itself, which bypasses the engines")
    reached.arguments = dict(zip(inspect.signature(decoder.forward).parameters, args, strict=False)) | keywords
    raise reached


def stop_at_decoder(model: Any) -> None:
    """Makes a copy of a model a front, which raises an error where it would use the decoder or a missing weight."""
    model.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)
    for own in (module._parameters for module in model.modules()):
        missing = {name: each for name, each in own.items() if each is not None and each.is_meta}
        own.update(
            {name: _InEngines(torch.empty(x.shape, dtype=x.dtype, device="meta"), False) for name, x in missing.items()}
        )


def decoder_arguments(front: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Calls the model, and returns what it gives to its decoder, which is all of `keywords` if it has none."""
    try:
        front(**keywords)
    except _ReachedError as reached:
        return reached.arguments
    return dict(keywords)


def with_weights(model: Any, weights: Mapping[str, Tensor], device: torch.device) -> Any:
    """Returns a copy of a model with copies of these weights on `device`. Other parameters are on the meta device."""
    twin, known = private_copy(model), dict(model.named_parameters(remove_duplicate=False))
    # Tied weights stay tied.
    given = {id(known[name]): each for name, each in weights.items() if name in known}

    @functools.cache
    def parameter(old: Tensor) -> Tensor:
        new = (
            given[id(old)].detach().to(device, copy=True) if id(old) in given else torch.empty_like(old, device="meta")
        )
        return torch.nn.Parameter(new, requires_grad=False)

    for path, module in twin.named_modules():
        for name, old in module._parameters.items():
            module._parameters[name] = None if old is None else parameter(old)
        for name, old in module._buffers.items():
            new = weights.get(f"{path}.{name}".lstrip("."), old)
            module._buffers[name] = new if new is None or new.is_meta else new.to(device, copy=True)
    return twin


def tensors_of(module: torch.nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def kept_tensors(model: Any, encoder_is_compiled: bool) -> dict[str, Tensor]:
    """Returns the tensors that a front keeps: those of the embeddings, and all that no engine holds."""
    return _kept(model, encoder_is_compiled, tensors_of)


def kept_layers(model: Any, encoder_is_compiled: bool) -> dict[str, Any]:
    """Returns the modules that a front may run."""
    return _kept(model, encoder_is_compiled, lambda module: dict(module.named_modules(remove_duplicate=False)))


def _kept(model: Any, encoder_is_compiled: bool, parts_of: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    compiled, embeddings = [model.get_decoder(), model.get_output_embeddings()], [embedding_of(model)]
    if encoder_is_compiled:
        compiled.append(encoder := model.get_encoder())
        embeddings += [encoder.get_input_embeddings()] if takes_text(model) else []
    dropped = {id(each) for module in compiled if module is not None for each in parts_of(module).values()}
    dropped -= {id(each) for module in embeddings for each in parts_of(module).values()}
    return {name: each for name, each in parts_of(model).items() if id(each) not in dropped}


def takes_text(model: Any) -> bool:
    """Returns whether the input of a model's encoder is token ids."""
    return model.main_input_name == model.get_encoder().main_input_name == "input_ids"
