"""Collects the decompositions that rewrite operators without a converter into operators with one."""

import functools
from collections.abc import Callable, Set
from typing import Any, TypeVar

import torch

from trtcore._base import _C
from trtcore._base import torch_internals as internals
from trtcore._base.errors import InputError
from trtcore._base.operators import op_name
from trtcore._frontends.pytorch.capture import instance_norms, quantized
from trtcore._frontends.pytorch.capture.compositions import RULES

aten = torch.ops.aten

Table = dict[Any, Callable[..., Any]]
Rule = TypeVar("Rule", bound=Callable[..., Any])

# PyTorch has sound rules for these too, outside its table for Core ATen.
_BEYOND_CORE = (
    aten._addmm_activation,
    aten._batch_norm_no_update,
    aten._batch_norm_with_update_functional,
    aten._native_batch_norm_legit_functional,
    aten.addmv,
    aten.dist,
    aten.narrow_copy,
    aten.permute_copy,
    aten.unbind_copy,
    aten.view_copy,
)

_from_users: Table = {}


def registering(operator: Any) -> Callable[[Rule], Rule]:
    """Returns the decorator that `trtcore.decomposition` uses to register a rule for an operator."""
    operator = getattr(operator, "_opoverload", operator)
    if isinstance(operator, internals.OpOverloadPacket):
        overloads = [getattr(operator, name) for name in operator.overloads()]
    elif isinstance(operator, internals.OpOverload):
        overloads = [operator]
    else:
        raise InputError(
            f"trtcore.decomposition takes an operator, such as torch.ops.mylib.myop, and got {operator!r}. "
            "A plain Python function needs none: it is traced as it is."
        )
    functional = [each for each in overloads if not each._schema.is_mutable]
    if not functional:
        raise InputError(f"{operator} changes its arguments in place, and a decomposition can only return results")

    def register(rule: Rule) -> Rule:
        _from_users.update(dict.fromkeys(functional, rule))
        return rule

    return register


@functools.lru_cache(maxsize=1)
def _standard(operator_count: int) -> Table:
    """Returns the standard rules. They are collected again once a library has added operators."""
    converted = _C.converted_ops()
    table = torch.export.default_decompositions().materialize() | internals.get_decompositions(_BEYOND_CORE) | RULES
    # This rule gives the attention weights where the operator gives their logsumexp.
    table.pop(aten._scaled_dot_product_flash_attention_for_cpu.default, None)
    return {operator: rule for operator, rule in table.items() if op_name(operator) not in converted}


def decomposition_table(kept_whole: Set[Any], traced: torch.fx.GraphModule | None = None) -> Table:
    """Returns the users' rules and the standard ones for operators without a converter, except for `kept_whole`.

    With the `traced` model, it adds the rules that suit only some models.
    """
    table = _standard(len(internals.all_operator_names())) | quantized.rules()
    table |= ({} if traced is None else instance_norms.rules_for(traced)) | _from_users
    return {operator: rule for operator, rule in table.items() if operator not in kept_whole}
