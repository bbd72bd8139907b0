"""A double for classic TensorRT: TensorRT-RTX, of which only what a classic release's real bindings accept is reached.

It shows that trtcore asks classic for nothing that it lacks. It shows nothing of classic's builder or kernels.
"""

import functools
import importlib.machinery
import json
import operator
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest
import tensorrt_rtx

# `make classic-bindings` puts each release here.
BINDINGS = Path(__file__).parents[3] / "build" / "classic-bindings"
RELEASES = ["10.3", "10.14", "10.16", "11"]
# What the bindings import from TensorRT's libraries. Returning nothing is what they do when CUDA does not start.
IMPORTED = [
    "createInferBuilder_INTERNAL",
    "createInferRefitter_INTERNAL",
    "createInferRuntime_INTERNAL",
    "getPluginRegistry",
    "createNvOnnxParser_INTERNAL",
    "createNvOnnxParserRefitter_INTERNAL",
    "getBuilderPluginRegistry",
    "getNvOnnxParserVersion",
    "initLibNvInferPlugins",
]
# Classes that trtcore derives from, and values that it only passes on.
UNWRAPPED = {"ILogger", "Logger", "IErrorRecorder", "IProgressMonitor", "IProfiler", "Dims", "IHostMemory"}


@functools.cache
def description_of(release):
    if not (BINDINGS / release / "tensorrt_bindings").is_dir():
        pytest.skip(f"the bindings of TensorRT {release} are not installed; run `make classic-bindings`")
    source = "".join(f"void* {name}(void) {{ return 0; }}" for name in IMPORTED)
    with tempfile.TemporaryDirectory() as folder:
        names = [f"lib{name}.so.{release[:2]}" for name in ("nvinfer", "nvinfer_plugin", "nvonnxparser")]
        for name in names:
            command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-xc", "-", "-o", name]
            subprocess.run(command, input=source, text=True, cwd=folder, check=True)
        libraries = [Path(folder, name) for name in names]
        script = Path(__file__).with_name("describe.py")
        return json.loads(subprocess.check_output([sys.executable, script, BINDINGS / release, *libraries]))


def is_a(value, kind):
    if "[" in kind:
        return isinstance(value, list | tuple) and all(is_a(each, kind.partition("[")[2][:-1]) for each in value)
    if kind in ("Dims", "Permutation") and isinstance(value, list | tuple):
        return is_a(value, "list[int]")
    if kind == "int" or "SupportsInt" in kind:
        return hasattr(value, "__index__")
    if kind == "float" or "SupportsFloat" in kind:
        return isinstance(value, int | float)
    if (kind == "Weights" and hasattr(value, "__array__")) or kind.lower() in ("object", "buffer"):
        return True
    return any(each.__name__ == kind for each in type(value).__mro__)


def require_accepted(what, overloads, values):
    def accepts(parameters):
        required = sum(not has_default for _, has_default in parameters)
        kinds = map(operator.itemgetter(0), parameters)
        return required <= len(values) <= len(parameters) and all(map(is_a, values, kinds))

    # Not a TypeError, which trtcore would take for a refusal of TensorRT's.
    assert any(map(accepts, overloads)), f"{what} takes {overloads}, not {values}"


def unwrapped(value):
    if type(value) in (list, tuple):
        return type(value)(map(unwrapped, value))
    return value.real if isinstance(value, Guarded) else value


class Guarded:
    """An object or a class of TensorRT-RTX, with only the members that the classic release gives it."""

    def __init__(self, module, real, kind):
        vars(self).update(module=module, real=real, kind=kind)

    def member(self, name):
        if name not in (members := self.module.members[self.kind]):
            raise AttributeError(f"{self.kind} of TensorRT {self.module.__version__} has no '{name}'")
        return members[name]

    def __getattr__(self, name):
        member, what = self.member(name), f"{self.kind}.{name}"
        if "called" not in member:
            return self.module.guarded(getattr(self.real, name))

        def call(*values):
            require_accepted(what, member["called"], values := unwrapped(values))
            self.module.calls.append((what, *values))
            behave = self.module.behaviours.get(what) or getattr(type(self.real), name)
            return self.module.guarded(behave(self.real, *values))

        return call

    def __setattr__(self, name, value):
        require_accepted(f"{self.kind}.{name}", self.member(name).get("assigned", []), [unwrapped(value)])
        setattr(self.real, name, unwrapped(value))

    def __call__(self, *values):
        require_accepted(self.kind, self.member("__init__")["called"], values := unwrapped(values))
        return self.module.guarded(self.module.behaviours.get(self.kind, self.real)(*values))

    def __eq__(self, other):
        return self.real is unwrapped(other)

    def __hash__(self):
        return id(self.real)


class ITimingCache:
    """A set of words in place of kernels' times. TensorRT-RTX would need a GPU for a timing cache of its own."""

    def __init__(self, config, data):
        self.words = set(bytes(data).split())

    def combine(self, other, ignore_mismatch):
        self.words |= other.words

    def serialize(self):
        return b" ".join(sorted(self.words))


class Classic(types.ModuleType):
    """The module of one release. `calls` lists the methods called, and `behaviours` replaces some by name."""

    def __init__(self, release, name):
        super().__init__(name)
        description = description_of(release)
        self.__spec__ = importlib.machinery.ModuleSpec(name, None)
        self.__version__, self.members = description["version"], description["members"]
        self.calls = []
        self.behaviours = {
            "IBuilderConfig.create_timing_cache": ITimingCache,
            "IBuilderConfig.set_timing_cache": lambda config, cache, ignore_mismatch: True,
        }

    def init_libnvinfer_plugins(self, logger, namespace):
        assert "init_libnvinfer_plugins" in self.members
        self.calls.append(("init_libnvinfer_plugins", namespace))

    def guarded(self, value):
        kind = type(value)
        is_own = kind is ITimingCache or kind.__module__.startswith("tensorrt_rtx")
        is_plain = kind.__name__ in UNWRAPPED or hasattr(kind, "__members__")
        return Guarded(self, value, kind.__name__) if is_own and not is_plain else value

    def __getattr__(self, name):
        if name.startswith("__") or name not in self.members:
            raise AttributeError(f"TensorRT {self.__version__} has no '{name}'")
        real = getattr(tensorrt_rtx, name)
        return real if self.members[name] is None or name in UNWRAPPED else Guarded(self, real, name)
