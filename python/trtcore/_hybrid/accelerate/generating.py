"""`GeneratingPart`, which stands in for the `generate` of a model of transformers and sends calls to a generator.

The generator's code is imported only once such a model is called, so `accelerate` does not need transformers.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcore._base.errors import Error, InputError, LoadError, UnsupportedError, naming_errors, warn
from trtcore._files.archive import Reader, Writer
from trtcore._files.saving import Loader
from trtcore._frontends.pytorch.isolation import stand_in
from trtcore._frontends.pytorch.state.opaque import Interposed, Opaque
from trtcore._hybrid.accelerate.baseline import Baseline, Verdict
from trtcore._hybrid.accelerate.compiling import location_of, options_for, require_eval, require_plain_calls
from trtcore._hybrid.accelerate.context import fallback_for
from trtcore._hybrid.accelerate.hooks import hooks_all_modules
from trtcore._hybrid.accelerate.methods import Method
from trtcore._hybrid.accelerate.recording import bypassing, thread
from trtcore._spec.report import Fallback, joined_path

# transformers tells this method of a model how many sequences and tokens a text may reach.
_SIZES_KNOWN = "_prepare_cache_for_generation"
# Each call reads this attribute afresh, so the engines do not depend on it.
_NOT_BAKED = frozenset({"generation_config"})
# However short the recorded texts were, the cache has room for this many tokens in all.
_LEAST_TOKENS = 2048


def generates(module: torch.nn.Module) -> bool:
    return hasattr(type(module), _SIZES_KNOWN)


class _Resuming:
    """A streamer that passes tokens on, and that can leave out those already passed when a call starts again."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._passed, self._seen = streamer, 0, 0

    def put(self, tokens: torch.Tensor) -> None:
        self._seen += 1
        if self._seen > self._passed:
            self._passed += 1
            self._streamer.put(tokens)

    def end(self) -> None:
        self._streamer.end()

    def start_again(self) -> None:
        self._seen = 0


class GeneratingPart(Opaque):
    """The generator of one model in an accelerated object. `owner` is the object's `Parts`."""

    def __init__(self, owner: Any, path: str, module: Any) -> None:
        self.owner, self.path, self.module = owner, path, module
        # The generator's engines, and what they have baked in. They are replaced together.
        self.serving: tuple[Any, Baseline] | None = None
        # Why it stays in Python, if it does. The modules inside it then get their own turn.
        self.fallback: Fallback | None = None
        self.engine_calls = self.missed_calls = 0
        # The most sequences and tokens of the recorded calls, and their arithmetic since the last compile.
        self._batch = self._length = self._work = 0
        self._methods = Method(module, "generate", self._generate), Method(module, _SIZES_KNOWN, self._record)

    def _generate(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if thread.bypassing or self.fallback is not None or not (self._batch or self._may_compile()):
            return original(*args, **kwargs)
        if (cause := self._hindrance(serving := self.serving)) is None and serving is not None:
            from trtcore._hybrid.generation.decoding import settings_of

            if (streamer := kwargs.get("streamer")) is not None:
                kwargs["streamer"] = streamer = _Resuming(streamer)
            try:
                with bypassing():
                    run = serving[0].decoder.run
                    result = run(type(self.module).generate, settings_of(self.module), args, kwargs, must_fit=True)
                self.engine_calls += 1
                return result
            except (InputError, UnsupportedError, torch.OutOfMemoryError) as error:
                cause = str(error).partition(". ")[0]
            if streamer is not None:
                streamer.start_again()
        self.owner.note_miss(self, cause)
        with bypassing():
            result = original(*args, **kwargs)
        if not self._batch:
            self._leave_in_python(UnsupportedError("it is not transformers' own way of generating"))
        return result

    def _may_compile(self) -> bool:
        """Looks at the model's cache before its first call, so that the modules inside it are recorded if need be."""
        from trtcore._hybrid.generation.trial import require_plain_cache

        try:
            with bypassing(), torch.inference_mode(False), torch.no_grad():
                require_plain_cache(stand_in(self.module))
        except UnsupportedError as error:
            self._leave_in_python(error)
        return self.fallback is None

    def _hindrance(self, serving: tuple[Any, Baseline] | None) -> str | None:
        """Returns why the engines cannot serve a call now, if there is a reason."""
        if serving is None:
            return "its generate has not been compiled"
        (engines, baseline), module = serving, self.module
        if torch.is_autocast_enabled(engines.decoder.pool.steps.device.type):
            return "they run under autocast; cast the model instead"
        if self._is_overridden():
            return "it has a hook, or a method of its own in place of its class's"
        if baseline.check() is Verdict.DOUBTFUL:
            from trtcore._hybrid.generation.trial import agrees

            with bypassing():
                (baseline.accept if agrees(engines.decoder, stand_in(module)) else baseline.reject)()
        if engines.decoder.pool.steps.device not in baseline.devices:
            return "it has moved to another device"
        return (
            None if baseline.check() is Verdict.SAME else f"its '{next(iter(baseline.changes), 'state')}' has changed"
        )

    def _is_overridden(self) -> bool:
        own = (each for name, each in vars(self.module).items() if callable(getattr(type(self.module), name, None)))
        has_hooks = bool(self.module._forward_hooks or self.module._forward_pre_hooks) or hooks_all_modules()
        return has_hooks or any(not isinstance(each, Interposed) or each.replaces_attribute for each in own)

    def _record(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        from trtcore._hybrid.generation.decoding import sizes_of_text

        batch, length, source = sizes_of_text(*args, **kwargs)
        self._batch, self._length = max(self._batch, batch), max(self._length, length, source)
        self._work += batch * length * sum(each.numel() for each in self.module.parameters())
        self.owner.has_news = True
        return original(*args, **kwargs)

    def compile(self, paths: Sequence[str]) -> None:
        """Brings the generator up to date with the recorded calls and the model. `paths` are all the modules'."""
        if not self._batch or self.fallback is not None:
            return
        from trtcore._hybrid.generation.engines import compile_engines
        from trtcore._hybrid.generation.survey import most_positions

        part: Any = self
        context, model = self.owner.context, stand_in(self.module)
        length = 1 << (max(self._length, _LEAST_TOKENS // self._batch) - 1).bit_length()
        length = min(length, most_positions(model) or length)
        work, self._work = self._work, 0
        self.owner.work += work
        if (serving := self.serving) is not None and serving[1].look() is not Verdict.CHANGED:
            layout, device = serving[0].layout, serving[0].decoder.pool.steps.device
            if self._batch <= layout.max_batch and length <= layout.max_length and device in serving[1].devices:
                return
        require_eval(self.path, self.module)
        self.serving = serving = None

        def tell(text: str) -> None:
            context.step(f"{self.path or 'model'}: {text}")

        try:
            with naming_errors("compiling"):
                location = location_of(part, context.options)
                require_plain_calls(part, (), location.device)
                if self._is_overridden():
                    raise UnsupportedError("it has a hook, or a method of its own in place of its class's")
                baseline = Baseline(self.module, _NOT_BAKED)
                placed: Any = {"executor": location.executor, "device": location.device, "calibration": None}
                options = dataclasses.replace(options_for(part, context.options, paths), **placed)
                self.serving = (
                    compile_engines(model, length, self._batch, options, tell, context.tally, False),
                    baseline,
                )
            self.owner.work_in_engines += work
        except Error as error:
            if not context.options.fallback:
                raise
            if not isinstance(error, UnsupportedError):
                warn(f"the generate of '{self.path or 'the model'}' stays in PyTorch, since {error}")
            self._leave_in_python(error)

    def _leave_in_python(self, reason: Exception) -> None:
        self.fallback = fallback_for(f"{type(self.module).__name__}.generate", self.path, reason)

    def write(self, writer: Writer, portable: bool) -> dict[str, Any]:
        """Adds the engines to an archive, and returns their entry for the manifest. The front is the model's own."""
        from trtcore._hybrid.generation.saving import write_modules

        assert self.serving is not None
        engines, baseline = self.serving
        if baseline.look() is Verdict.CHANGED:
            name = joined_path(self.path, baseline.changes[0])
            raise UnsupportedError(f"'{name}' has changed since the engines were made. Call handle.update() first.")
        fingerprint = writer.add(json.dumps(baseline.expected).encode())
        return {"path": self.path, "fingerprint": fingerprint} | write_modules(engines, writer, portable)

    def read(self, entry: Mapping[str, Any], reader: Reader, loader: Loader) -> None:
        """Takes the engines that `write` wrote. Raises LoadError if they were made from another model."""
        from trtcore._hybrid.generation.engines import Engines
        from trtcore._hybrid.generation.saving import read_modules

        baseline = Baseline(self.module, _NOT_BAKED, json.loads(reader.blob(entry["fingerprint"])))
        if baseline.verdict is Verdict.CHANGED:
            raise LoadError(
                f"'{joined_path(self.path, baseline.changes[0])}' differs from what was compiled. Load the same "
                "weights first, or call trtcore.accelerate on this object."
            )
        layout, modules = read_modules(entry, reader, loader.near(next(self.module.parameters())))
        self._batch, self._length = layout.max_batch, layout.max_length
        self.serving = Engines.of(stand_in(self.module), layout, modules), baseline

    def remove(self) -> None:
        if self.serving is not None:
            self.serving[1].release()
        self.serving = None
        for method in self._methods:
            method.remove()
