"""Implements `compile_generator`, and the object that it returns in place of a Hugging Face causal model."""

import copy
import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel

from trtcore._base.errors import InputError, UnsupportedError, naming_errors
from trtcore._base.progress import Step, progress
from trtcore._frontends.pytorch.capture.model import ModelCall
from trtcore._frontends.pytorch.entry import compile_whole
from trtcore._frontends.pytorch.isolation import private_copy
from trtcore._hybrid.generation.cache import CachePool
from trtcore._hybrid.generation.decoding import Decoder, most_positions, settings_of
from trtcore._hybrid.generation.rotary import settle_rotary_embeddings
from trtcore._hybrid.generation.step import cache_like, step, step_inputs
from trtcore._hybrid.generation.trial import require_same_text
from trtcore._runtime.module import CompiledModule
from trtcore._spec.options import Options

# Held while a generator takes new weights, so that no update is lost to another.
_updating = threading.RLock()
# Engines have a cache of their own, whatever the model's settings ask for.
_CACHE_SETTINGS = {"cache_implementation": None, "use_cache": True}


@dataclasses.dataclass(frozen=True)
class _Engines:
    """The parts of a generator that depend on the weights.

    They are replaced together, so a call of `generate` keeps the ones that it started with.
    """

    pool: CachePool
    decoder: Decoder

    def running(self, fast: CompiledModule) -> "_Engines":
        pool = CachePool(fast, self.pool.like)
        return _Engines(pool, dataclasses.replace(self.decoder, lend=pool.lend))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Engines":
        return self.running(copy.deepcopy(self.pool.fast, memo))


class _Generator:
    """A mixin that overrides the model's class, in an object that has the model's settings but none of its layers."""

    config: Any
    generation_config: Any
    _engines: _Engines
    # The model with its weights on the meta device.
    _outline: Any

    @property
    def device(self) -> torch.device:
        return self._engines.decoder.device

    @property
    def dtype(self) -> torch.dtype:
        return self._engines.decoder.dtype

    @property
    def report(self) -> Any:
        return self._engines.pool.fast.report

    def generate(self, *args: Any, **keywords: Any) -> Any:
        return self._engines.decoder.generate(vars(self), args, keywords)

    def forward(self, *args: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError("this model gives one token at a time, so call its generate(input_ids, ...)")

    def update_weights(self, state_dict: Mapping[str, Tensor], *, refit: bool = False) -> None:
        self._change(lambda fast: fast.update_weights(state_dict, refit=refit))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return self._change(lambda fast: fast.load_state_dict(state_dict, strict))

    def _change(self, change: Callable[[CompiledModule], Any]) -> Any:
        """Applies a change to a copy of the compiled module, since recorded steps go on using the old engines."""
        with _updating:
            result = change(fast := copy.deepcopy(self._engines.pool.fast))
            self._engines = self._engines.running(fast)
        return result

    def state_dict(self, *args: Any, **keywords: Any) -> Any:
        return self._engines.pool.fast.state_dict(*args, **keywords)

    def _load_from_state_dict(self, *args: Any) -> NoReturn:
        raise UnsupportedError("a generator takes weights through its own load_state_dict, not through its parent's")

    def num_parameters(self, *args: Any, **keywords: Any) -> int:
        return self._outline.num_parameters(*args, **keywords)

    def save_pretrained(self, *args: Any, **keywords: Any) -> Any:
        """Saves the model with its current weights, as transformers loads it. The engines are not saved."""
        return self._original().save_pretrained(*args, **keywords)

    def push_to_hub(self, *args: Any, **keywords: Any) -> Any:
        return self._original().push_to_hub(*args, **keywords)

    def _original(self) -> Any:
        model = private_copy(self._outline)
        model.load_state_dict(self.state_dict(), assign=True)
        replaced = {name: getattr(model.generation_config, name) for name in _CACHE_SETTINGS}
        model.config, model.generation_config = copy.deepcopy((self.config, self.generation_config))
        vars(model.generation_config).update(replaced)
        return model

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = object.__new__(type(self))
        memo[id(self._outline)] = self._outline
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError("a generator cannot be pickled. Use save_pretrained, and compile again after loading")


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

    kept = {*dir(torch.nn.Module), *vars(GenerationMixin), *vars(_Generator)}
    methods = [name for name, each in inspect.getmembers_static(kind) if inspect.isfunction(each)]
    refusals = {name: refusal(name) for name in methods if name not in kept and not name.startswith("_")}
    return type(kind.__name__, (_Generator, kind), {"__module__": kind.__module__, **refusals})


def compile_generator(model: Any, max_length: int, max_batch: int, options: Mapping[str, Any]) -> Any:
    _require_fit(model, max_length, max_batch)
    if (settings := Options.parse(options)).dims:
        raise InputError("dims names the sizes of an ONNX model; a generator takes max_length and max_batch")
    try:
        with naming_errors("compiling"), progress(settings.progress) as tell, torch.inference_mode(False):
            pool, outline = _compile_step(model, max_length, max_batch, settings, tell), _without_weights(model)
    except UnsupportedError as error:
        raise UnsupportedError(f"{type(model).__name__} cannot generate through engines, since {error}") from error

    engines = _Engines(pool, Decoder.of(model, pool.lend, pool.fast.device, pool.like.dtype, max_batch))
    generator: Any = object.__new__(_generator_class(engines.decoder.kind))
    vars(generator).update(settings_of(outline), _engines=engines, _outline=outline)
    generator.config, generator.generation_config = copy.deepcopy((model.config, model.generation_config))
    vars(generator.generation_config).update(_CACHE_SETTINGS)
    return generator


def _require_fit(model: Any, max_length: int, max_batch: int) -> None:
    if not (isinstance(model, PreTrainedModel) and model.can_generate()) or isinstance(model, _Generator):
        advice = "; merge its adapters with merge_and_unload()" if hasattr(model, "merge_and_unload") else ""
        raise InputError(f"model must be a causal language model of transformers, not {type(model).__name__}{advice}")
    if model.training:
        raise InputError("the model is in training mode; call `.eval()` on it before compiling")
    if model.device.type == "meta":
        raise InputError("the model's weights are on the meta device; load them before compiling")
    if not all(isinstance(each, int) and each > 0 for each in (max_length, max_batch)):
        raise InputError(f"max_length and max_batch must be 1 or more, not {max_length!r} and {max_batch!r}")
    if max_length > (most := most_positions(model)):
        raise InputError(f"max_length is {max_length}, but the model has {most} positions")


@torch.no_grad()
def _compile_step(model: Any, length: int, batch: int, options: Options, tell: Step) -> CachePool:
    """Compiles the step function whole or not at all, since parts around its cache would be slower than the model."""
    if model.config.is_encoder_decoder:
        raise UnsupportedError("it has an encoder")
    tell("Comparing steps with the model's generate")
    require_same_text(model, length)
    settle_rotary_embeddings(stepped := private_copy(model))
    call = ModelCall.of(types.MethodType(step, stepped), step_inputs(stepped, length, batch), None)
    return CachePool(compile_whole(call, options, tell), cache_like(stepped, length))


def _without_weights(model: torch.nn.Module) -> Any:
    outline = private_copy(model)
    blank = functools.cache(lambda weight: torch.nn.Parameter(torch.empty_like(weight, device="meta"), False))
    for module in outline.modules():
        own = module._parameters.items()
        vars(module)["_parameters"] = {name: None if each is None else blank(each) for name, each in own}
    return outline
