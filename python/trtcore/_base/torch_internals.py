"""The private names of PyTorch that trtcore uses, each looked up when it is first needed.

If a PyTorch release renames one, only the feature that needs it breaks, and this is the one file to change.
"""

import pkgutil
from typing import Any

import torch

from trtcore._base.errors import UnsupportedError

_HOMES = {
    "torch._C": {
        "all_operator_names": "_dispatch_get_all_op_names",
        "any_requires_grad": "_any_requires_grad",
        "begin_allocating_to_pool": "_cuda_beginAllocateCurrentThreadToPool",
        "data_address": "_data_address",
        "DisableTorchDispatch": "_DisableTorchDispatch",
        "DisableTorchFunction": "DisableTorchFunction",
        "dispatch_mode_count": "_len_torch_dispatch_stack",
        "end_allocating_to_pool": "_cuda_endAllocateToPool",
        "infer_script_type": "_jit_try_infer_type",
        "is_copy_on_write": "_is_cow_tensor",
        "is_transforming": "_are_functorch_transforms_active",
        "is_tracing": "_is_tracing",
        "parse_schema": "parse_schema",
        "pop_dispatch_mode": "_pop_torch_dispatch_stack",
        "push_dispatch_mode": "_push_on_torch_dispatch_stack",
        "release_pool": "_cuda_releasePool",
        "set_cudnn_enabled": "_set_cudnn_enabled",
        "set_grad_enabled": "_set_grad_enabled",
    },
    "torch": {"check": "_check", "lazy_clone": "_lazy_clone"},
    "torch.cuda": {"spin_on_gpu": "_sleep"},
    "torch._decomp": {name: name for name in ("decomposition_table", "get_decompositions")},
    "torch._decomp.decompositions": {"decompositions": ""},
    "torch._dynamo.backends.registry": {"dynamo_backends": "_BACKENDS"},
    "torch._dynamo.source": {"ConstantSource": "ConstantSource"},
    "torch._dynamo.exc": {"DynamoTracingError": "TorchRuntimeError"},
    "torch._guards": {"active_fake_mode": "active_fake_mode"},
    "torch._library.fake_impl": {"FakeImplCtx": "FakeImplCtx"},
    "torch._ops": {name: name for name in ("HigherOrderOperator", "OperatorBase", "OpOverload", "OpOverloadPacket")},
    "torch._subclasses.fake_impls": {"fake_impls": ""},
    "torch._subclasses.fake_tensor": {name: name for name in ("FakeTensor", "FakeTensorMode")},
    "torch._utils": {"flatten_dense_tensors": "_flatten_dense_tensors"},
    "torch.export._remove_effect_tokens_pass": {"remove_effect_tokens": "_remove_effect_tokens"},
    "torch.export._trace": {"export_trace": ""},
    "torch.fx.experimental._config": {"fx_config": ""},
    "torch.nn.modules.batchnorm": {"BatchNorm": "_BatchNorm"},
    "torch.nn.modules.dropout": {"Dropout": "_DropoutNd"},
    "torch.nn.modules.module": {
        "call_module": "Module._call_impl",
        "global_forward_hooks": "_global_forward_hooks",
        "global_forward_pre_hooks": "_global_forward_pre_hooks",
    },
    "torch.utils._python_dispatch": {
        "disable_current_modes": "_disable_current_modes",
        "TorchDispatchMode": "TorchDispatchMode",
    },
    "torch.utils._pytree": {
        name: name for name in ("tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten")
    },
}
# Maps trtcore's name to "module:attribute". An empty attribute means the module itself.
NAMES = {name: f"{module}:{attribute}" for module, names in _HOMES.items() for name, attribute in names.items()}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    except (AttributeError, ImportError) as error:
        raise UnsupportedError(
            f"PyTorch {torch.__version__} has no {NAMES[name].replace(':', '.').rstrip('.')}, which trtcore needs for "
            "this. Upgrade trtcore, or use a release of PyTorch that docs/tensorrt.md lists."
        ) from error
    return found
