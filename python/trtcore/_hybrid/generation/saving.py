"""Writes a generator's engines into an archive with all that its front needs, and reads them back."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from trtcore._base.dtypes import dtype_name, torch_dtype
from trtcore._base.errors import LoadError, UnsupportedError
from trtcore._base.progress import silenced
from trtcore._files.archive import Reader, Writer
from trtcore._files.saving import Loader, write_module
from trtcore._files.tensors import read_tensor, write_tensor
from trtcore._hybrid.generation import front
from trtcore._hybrid.generation.alterations import alter, alterations
from trtcore._hybrid.generation.engines import Engines
from trtcore._hybrid.generation.layout import Layout
from trtcore._runtime.encoding.classes import look_up, name_of
from trtcore._runtime.encoding.values import decode, encode


def write_modules(engines: Engines, writer: Writer, portable: bool) -> dict[str, Any]:
    """Adds the compiled modules to an archive, and returns their entries for the manifest."""
    modules = {name: write_module(each, writer, portable, attributes=False) for name, each in engines.modules.items()}
    return {"layout": dataclasses.asdict(engines.layout), "modules": modules}


def read_modules(entry: Mapping[str, Any], reader: Reader, loader: Loader) -> tuple[Layout, dict[str, Any]]:
    return Layout(**entry["layout"]), {name: loader.module(reader, each) for name, each in entry["modules"].items()}


def write_engines(engines: Engines, generation_config: Any, writer: Writer, portable: bool) -> dict[str, Any]:
    """Adds the modules and the front's tensors to an archive, and returns an entry from which both can be rebuilt."""
    model = engines.outline
    entry = {
        "class": name_of(type(model)),
        "config_class": name_of(type(model.config)),
        "config": encode(model.config.to_dict()),
        "generation_config": encode(generation_config.to_dict()),
        "uses_sdpa": model.config._attn_implementation == "sdpa",
        "dtype": dtype_name(model.dtype),
    }
    rebuilt, has_encoder = _outline(entry), "encoder" in engines.modules
    own, tensors, by_slot = _plain_tensors(engines), dict[str, Any](), dict[int, Tensor]()
    for name, slot in front.kept_tensors(rebuilt, has_encoder).items():
        is_first = id(slot) not in by_slot
        if (
            name not in own
            or own[name].shape != slot.shape
            or not own[name].equal(by_slot.setdefault(id(slot), own[name]))
        ):
            raise UnsupportedError(f"'{name}' runs in PyTorch, and is not the layer that the model's config describes")
        tensors |= {name: write_tensor(writer, own[name].detach())} if is_first else {}
    attributes = encode(alterations(model, front.kept_layers(rebuilt, has_encoder)))
    return entry | {"tensors": tensors, "attributes": attributes} | write_modules(engines, writer, portable)


def read_engines(entry: Mapping[str, Any], reader: Reader, loader: Loader) -> Engines:
    outline, tensors = _outline(entry), {name: read_tensor(reader, each) for name, each in entry["tensors"].items()}
    alter(outline, decode(entry["attributes"]) if "attributes" in entry else {})
    slots = front.kept_tensors(outline, "encoder" in entry["modules"])
    filled = {id(slots[name]): each for name, each in tensors.items() if name in slots}
    for name in (
        name for name, slot in slots.items() if id(slot) not in filled or filled[id(slot)].shape != slot.shape
    ):
        raise LoadError(f"it has no '{name}' that fits this release of transformers; compile the model again")
    weights = {name: filled[id(slot)] for name, slot in slots.items()}
    return Engines(outline, *read_modules(entry, reader, loader), weights)


def _plain_tensors(engines: Engines) -> dict[str, Tensor]:
    """Returns the front's tensors, with any PEFT adapters merged into the layers that they wrap."""
    own = engines.decoder.front
    tensors = front.kept_tensors(own, "encoder" in engines.modules)
    for path, module in own.named_modules(remove_duplicate=False):
        if hasattr(module, "merge") and f"{path}.base_layer.weight" in tensors:
            if not (module.merged or module.disable_adapters):
                (module := copy.deepcopy(module)).merge()
            tensors |= dict(module.get_base_layer().named_parameters(path))
    return tensors


def _outline(entry: Mapping[str, Any]) -> Any:
    """Builds the model that an entry describes, on the meta device."""
    kind, config_kind = _class(entry["class"], PreTrainedModel), _class(entry["config_class"], PreTrainedConfig)
    with silenced("transformers"), torch.device("meta"):
        config = config_kind.from_dict(decode(entry["config"]))
        config._attn_implementation = "sdpa" if entry["uses_sdpa"] else "eager"
        model = torch.nn.Module.to(kind(config), torch_dtype(entry["dtype"])).eval()
        model.generation_config = GenerationConfig.from_dict(decode(entry["generation_config"]))
    return model


def _class(name: str, base: type) -> Any:
    if not (isinstance(found := look_up(name), type) and issubclass(found, base)):
        raise UnsupportedError(f"the class {name} is not one that this process can find by name; import it first")
    return found
