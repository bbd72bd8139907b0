"""Lists the settings and names of Torch-TensorRT that have no effect here or are refused.

docs/migrating.md repeats these lists.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from trtcore._base.errors import UnsupportedError, warn
from trtcore._spec.foreign import Rule, by_name

_STREAMING = "engines keep all their weights on the GPU", "Make the weights smaller with `quantize`."
_WINDOWS = "trtcore runs on Linux only", "For a program of your own on Windows, build a plain plan with TensorRT-RTX."
_ONE_GPU = "an engine runs on one GPU", "Compile the modules between the collective operations, in each process."

# A setting that is refused passes in silence if its value is None, False or empty.
SETTINGS = (
    Rule(
        "min_block_size use_fast_partitioner assume_dynamic_shape_support fallback_data_dependent_ops",
        "every operator that converts goes into an engine, and the others run in PyTorch",
    ),
    Rule(
        "enable_experimental_decompositions use_complex_decomposition decompose_attention "
        "disabled_constant_fold_exclusions",
        "trtcore chooses its own decompositions and folds",
    ),
    Rule("attn_bias_is_causal", "an attention mask is always applied as it is"),
    Rule("pass_through_build_failures", "a failed build is always an error"),
    Rule("truncate_double truncate_long_and_double", "engines have int64, and float64 keeps its precision"),
    Rule("use_explicit_typing", "networks are always strongly typed"),
    Rule("use_fp32_acc", "float16 matrix multiplications always accumulate in float32"),
    Rule(
        "autocast_max_output_threshold autocast_max_depth_of_reduction",
        "trtcore finds the operators that need float32 by calibration and verification",
    ),
    Rule("allow_shape_tensors", "sizes are always computed inside the engines"),
    Rule(
        "sparse_weights num_avg_timing_iters max_aux_streams tiling_optimization_level l2_limit_for_tiling",
        "TensorRT chooses kernels with its own defaults, which matter only for speed and memory",
    ),
    Rule("dla_sram_size dla_local_dram_size dla_global_dram_size", "engines always run on the GPU"),
    Rule(
        "immutable_weights refit make_refittable make_refitable refit_identical_engine_weights",
        "every compiled module takes new weights",
    ),
    Rule("version_compatible hardware_compatible", "a saved module is rebuilt for another TensorRT or GPU"),
    Rule("timing_cache_path runtime_cache_path", "timings and kernels are kept in the cache, beside the engines"),
    Rule("engine_cache_size", "the variable `TRTCORE_CACHE_BYTES` limits the cache"),
    Rule("use_python_runtime lazy_engine_init", "there is one runtime, which loads each engine when it first runs"),
    Rule(
        "cuda_graph_strategy dynamic_shapes_kernel_specialization_strategy",
        "a shape that recurs always gets its own kernels and CUDA graph",
    ),
    Rule("offload_module_to_cpu", "compiling never changes the model, which you may move or drop afterwards"),
    Rule(
        "strict prefer_deferred_runtime_asserts_over_guards allow_complex_guards_as_runtime_asserts",
        "trtcore captures the model in its own way",
    ),
    Rule("output_format", "`save` chooses the format"),
    Rule("retrace use_legacy_exporter pickle_protocol", "saving always works in one way"),
    Rule("format", "inputs may have any strides"),
    Rule("engine_capability capability", "trtcore builds only standard engines for the GPU", "Leave it out."),
    Rule("enable_weight_streaming weight_streaming_budget", *_STREAMING),
    Rule("strip_engine_weights", "engines always hold their weights", "Ship the model, and compile it where it runs."),
    Rule("custom_engine_cache", "the cache is always a folder", "Name it in `engine_cache_dir`."),
    Rule(
        "enable_resource_partitioning cpu_memory_budget dynamically_allocate_resources",
        "trtcore keeps to no budget of memory",
        "Limit the size of each engine with `engine_operators`.",
    ),
    Rule("use_distributed_mode_trace", *_ONE_GPU),
    Rule("enable_cross_compile_for_windows", *_WINDOWS),
    Rule(
        "arg_input_binding_names kwarg_input_binding_names output_binding_names lift_mutable_buffers",
        "an engine's bindings follow the model's arguments and results",
        "Compile a module that takes and returns the tensors under those names.",
    ),
    Rule("is_shape_tensor", "sizes come from the shapes of tensors", "Pass a tensor that has the size as an axis."),
    Rule("extra_files", "`save` writes only the module", "Pass them to `torch.jit.save` or `torch.export.save`."),
)
# These replace the rules above for a serialised engine, which has no trtcore around it.
ENGINE_SETTINGS = (
    Rule(
        "version_compatible hardware_compatible refit make_refittable make_refitable refit_identical_engine_weights "
        "immutable_weights=False",
        "a serialised engine is built for one TensorRT and one set of weights",
        "Use `compile` and `trtcore.save`, or choose its GPUs with `target`.",
    ),
)
NAMES = (
    Rule(
        "runtime.enable_cudagraphs runtime.set_cudagraphs_mode", "calls replay a CUDA graph unless `cuda_graphs=False`"
    ),
    Rule(
        "runtime.enable_pre_allocated_outputs runtime.enable_output_allocator",
        "results always come from PyTorch's allocator",
    ),
    Rule("runtime.set_multi_device_safe_mode", "every call already selects its module's GPU"),
    Rule(
        "runtime.optimization_profile runtime.runtime_config runtime.set_dynamic_shapes_kernel_strategy",
        "each call gets the profile and the kernels that suit its shapes",
    ),
    Rule("logging.set_logging_prefix logging.set_is_colored_output_on", "Python's `logging` formats the log"),
    Rule(
        "MutableTorchTensorRTModule.set_expected_dynamic_shape_range",
        "the module learns its ranges from the calls",
    ),
    Rule("runtime.weight_streaming MutableTorchTensorRTModule.set_weight_streaming_ctx", *_STREAMING),
    Rule(
        "runtime.RuntimeSettings runtime.RuntimeCache runtime.runtime_cache",
        "kernels are kept in the cache, beside the engines",
        "Name its folder in `engine_cache_dir`.",
    ),
    Rule(
        "runtime.TorchTensorRTModule runtime.PythonTorchTensorRTModule ts.embed_engine_in_new_module",
        "trtcore opens engines from files",
        "Write the engine to a file, and call `trtcore.load`. The result can be scripted.",
    ),
    Rule(
        "cross_compile_for_windows load_cross_compiled_exported_program dynamo.cross_compile_for_windows "
        "dynamo.save_cross_compiled_exported_program dynamo.load_cross_compiled_exported_program",
        *_WINDOWS,
    ),
    Rule(
        "dynamo.CompilationSettings ts.TensorRTCompileSpec fx",
        "trtcore has one compiler, whose settings are keywords",
        "Call `compile`.",
    ),
    Rule(
        "ts.check_method_op_support",
        "what converts depends on the inputs",
        "Call `trtcore.explain(model, inputs)`, which lists what does not.",
    ),
    Rule(
        "dynamo.conversion dynamo.lowering kernels",
        "trtcore takes no converters, passes or plugins in Python",
        "Register a `trtcore.decomposition`, or leave the operator to PyTorch.",
    ),
    Rule(
        "ptq.CacheCalibrator",
        "trtcore measures its own scales, and reads no calibration table",
        "Use `ptq.DataLoaderCalibrator`.",
    ),
    Rule("distributed", *_ONE_GPU),
    Rule("executorch", "trtcore writes no ExecuTorch programs", "Save TorchScript for a C++ program."),
)
_SETTINGS, _ENGINE_SETTINGS, _NAMES = by_name(SETTINGS), by_name(ENGINE_SETTINGS), by_name(NAMES)
_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warn(message)


def screened(settings: dict[str, Any], for_engine: bool = False) -> dict[str, Any]:
    """Returns the settings that have no rule. It warns of each that has no effect, and raises for one refused."""
    for name, value in settings.items():
        stated = f"{name}=False" if value is False else name
        strict = _ENGINE_SETTINGS.get(stated) if for_engine and value is not None else None
        if (rule := strict or _SETTINGS.get(name)) is None:
            continue
        if not rule.instead:
            warn_once(rule.message(name))
        elif strict or value:
            raise UnsupportedError(rule.message(stated))
    return {name: value for name, value in settings.items() if name not in _SETTINGS}


class StandIn:
    """A function, class or package of Torch-TensorRT that has a rule. It can be imported, and answers when called."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> contextlib.AbstractContextManager[Any]:
        """Refuses the call, or else returns a context that yields the first argument, which is usually a module."""
        rule = _NAMES[self._name]
        if rule.instead:
            raise UnsupportedError(rule.message(self._name))
        warn_once(rule.message(self._name))
        return contextlib.nullcontext(next(iter((*args, *kwargs.values())), None))

    def __getattr__(self, name: str) -> "StandIn":
        if name.startswith("_"):
            raise AttributeError(name)
        return self


def stand_ins(prefix: str) -> Callable[[str], StandIn]:
    """Returns the `__getattr__` of a module whose names in the rules begin with `prefix`."""

    def find(name: str) -> StandIn:
        if prefix + name not in _NAMES:
            raise AttributeError(f"trtcore.compat has no '{prefix}{name}'; docs/migrating.md lists its names")
        return StandIn(prefix + name)

    return find
