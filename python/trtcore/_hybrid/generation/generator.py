"""Implements `compile_generator`, and the object that it returns in place of a Hugging Face model."""

import copy
import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from trtcore._base.errors import InputError, UnsupportedError, ignoring_warnings, naming_errors
from trtcore._base.progress import progress
from trtcore._files.archive import Reader, Writer
from trtcore._files.saving import Loader
from trtcore._frontends.pytorch.capture.selection import Tally
from trtcore._frontends.pytorch.isolation import private_copy
from trtcore._hybrid.generation.decoding import settings_of
from trtcore._hybrid.generation.engines import Engines, compile_engines
from trtcore._hybrid.generation.saving import read_engines, write_engines
from trtcore._hybrid.generation.survey import most_positions
from trtcore._spec.options import Options

# Held while a generator takes new weights, so that no update is lost to another.
_updating = threading.RLock()
# Engines have a cache of their own, whatever the model's settings ask for.
_CACHE_SETTINGS = {"cache_implementation": None, "use_cache": True}
# The settings of PEFT adapters that do part of their work outside the model's layers.
_OUTSIDE_LAYERS = "is_prompt_learning", "alora_invocation_tokens", "xlora_depth"


class Generator:
    """A mixin that overrides the model's class, in an object that has the model's settings but none of its layers."""

    config: Any
    generation_config: Any
    _engines: Engines

    @property
    def device(self) -> torch.device:
        return self._engines.decoder.pool.steps.device

    @property
    def dtype(self) -> torch.dtype:
        return self._engines.decoder.dtype

    @property
    def report(self) -> Any:
        return self._engines.report

    def generate(self, *args: Any, **keywords: Any) -> Any:
        return self._run(type(self._engines.outline).generate, args, keywords)

    def _run(self, method: Any, args: Any, keywords: Any) -> Any:
        (engines := self._engines).agreement.require()
        return engines.decoder.run(method, vars(self), args, keywords)

    def forward(self, *args: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError("this model gives one token at a time, so call its generate(input_ids, ...)")

    def update_weights(self, state_dict: Mapping[str, Tensor], *, refit: bool = False) -> None:
        with _updating:
            self._engines = self._engines.with_weights(state_dict, refit)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        given = self._engines.unwrapped(state_dict)
        # The outline has the same keys and shapes, and no values to change.
        with ignoring_warnings(".*non-meta parameter"):
            keys = private_copy(self._engines.outline).load_state_dict(given, strict)
        self.update_weights({name: each for name, each in given.items() if name not in keys.unexpected_keys})
        return keys

    def state_dict(self, *args: Any, **keywords: Any) -> Any:
        return self._engines.modules["step"].state_dict(*args, **keywords)

    def get_input_embeddings(self) -> Any:
        return self._engines.decoder.front.get_input_embeddings()

    def _load_from_state_dict(self, *args: Any) -> NoReturn:
        raise UnsupportedError("a generator takes weights through its own load_state_dict, not through its parent's")

    def num_parameters(self, *args: Any, **keywords: Any) -> int:
        return self._engines.outline.num_parameters(*args, **keywords)

    def save_pretrained(self, *args: Any, **keywords: Any) -> Any:
        """Saves the model with its current weights, as transformers loads it. The engines are not saved."""
        return self._original().save_pretrained(*args, **keywords)

    def push_to_hub(self, *args: Any, **keywords: Any) -> Any:
        return self._original().push_to_hub(*args, **keywords)

    def _original(self) -> Any:
        if hasattr(model := private_copy(self._engines.outline), "peft_config"):
            raise UnsupportedError("a model with adapters is saved by the original, or with trtcore.save")
        model.load_state_dict(self.state_dict(), assign=True)
        replaced = {name: getattr(model.generation_config, name) for name in _CACHE_SETTINGS}
        model.config, model.generation_config = copy.deepcopy((self.config, self.generation_config))
        vars(model.generation_config).update(replaced)
        return model

    def _write(self, writer: Writer, portable: bool) -> dict[str, Any]:
        return {"generator": write_engines(self._engines, self.generation_config, writer, portable)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = object.__new__(type(self))
        memo[id(self._engines)] = self._engines
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError("a generator cannot be pickled. Use trtcore.save and trtcore.load")


@functools.cache
def _generator_class(kind: type) -> type:
    """Returns a subclass of the model's class, in which each method that needs the missing layers raises."""

    def refusal(name: str) -> Callable[..., NoReturn]:
        def refuse(*args: Any, **keywords: Any) -> NoReturn:
            raise UnsupportedError(
                f"{name} needs the model's layers, which a generator has replaced by engines. Call it on the original "
                "model, and compile that again."
            )

        return refuse

    def running(method: Any) -> Callable[..., Any]:
        def run(self: Generator, *args: Any, **keywords: Any) -> Any:
            return self._run(method, args, keywords)

        return functools.wraps(method)(run)

    # A model may have further ways to generate in a mixin, such as Whisper's `detect_language`.
    mixins = [
        each for each in kind.__mro__ if issubclass(each, GenerationMixin) and not issubclass(each, torch.nn.Module)
    ]
    generating = {name for each in mixins for name in vars(each)}
    kept = {*dir(torch.nn.Module), *vars(GenerationMixin), *vars(Generator)}
    methods = [name for name, each in inspect.getmembers_static(kind) if inspect.isfunction(each)]
    own = {
        name: running(getattr(kind, name)) if name in generating else refusal(name)
        for name in methods
        if name not in kept and not name.startswith("_")
    }
    return type(kind.__name__, (Generator, kind), {"__module__": "trtcore", **own})


def generator_of(engines: Engines, config: Any, generation_config: Any) -> Any:
    """Returns a generator that runs these engines, with copies of these settings."""
    generator: Any = object.__new__(_generator_class(engines.outline.__class__))
    vars(generator).update(settings_of(engines.outline), _engines=engines)
    generator.config, generator.generation_config = copy.deepcopy((config, generation_config))
    vars(generator.generation_config).update(_CACHE_SETTINGS)
    return generator


def load_generator(reader: Reader, loader: Loader) -> Any:
    engines = read_engines(reader.manifest["generator"], reader, loader)
    return generator_of(engines, engines.outline.config, engines.outline.generation_config)


def compile_generator(model: Any, max_length: int, max_batch: int, options: Mapping[str, Any]) -> Any:
    inner = unwrapped(model)
    _require_fit(inner, max_length, max_batch)
    if (settings := Options.parse(options)).dims:
        raise InputError("dims names the sizes of an ONNX model; a generator takes max_length and max_batch")
    try:
        with naming_errors("compiling"), progress(settings.progress) as tell, torch.inference_mode(False):
            engines = compile_engines(inner, max_length, max_batch, settings, tell, tally := Tally(settings), True)
            tally.warn()
    except UnsupportedError as error:
        raise UnsupportedError(f"{type(inner).__name__} cannot generate through engines, since {error}") from error
    return generator_of(engines, inner.config, model.generation_config)


def unwrapped(model: Any) -> Any:
    """Returns the model of transformers inside a PEFT model, whose layers have the adapters, or else the model."""
    if isinstance(model, PreTrainedModel) or not hasattr(model, "get_base_model"):
        return model
    if any(getattr(each, name, None) for each in model.peft_config.values() for name in _OUTSIDE_LAYERS):
        raise UnsupportedError("only adapters that lie wholly within the model's layers can be compiled, as LoRA does")
    return model.get_base_model()


def _require_fit(model: Any, max_length: int, max_batch: int) -> None:
    if not (isinstance(model, PreTrainedModel) and model.can_generate()) or isinstance(model, Generator):
        raise InputError(f"model must be a model of transformers that can generate, not {type(model).__name__}")
    if model.training:
        raise InputError("the model is in training mode; call `.eval()` on it before compiling")
    if model.device.type == "meta":
        raise InputError("the model's weights are on the meta device; load them before compiling")
    if not all(isinstance(each, int) and each > 0 for each in (max_length, max_batch)):
        raise InputError(f"max_length and max_batch must be 1 or more, not {max_length!r} and {max_batch!r}")
    if 0 < (most := most_positions(model)) < max_length:
        raise InputError(f"max_length is {max_length}, but the model has {most} positions")
