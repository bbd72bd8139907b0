"""Defines how a step computes a mixture of experts: with sizes that do not depend on which experts are chosen."""

from typing import Any

from torch import Tensor

from trtcore._hybrid.generation.operators import by_expert


def mix_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Implements transformers' interface for experts. Each token is repeated for each of its experts."""
    experts, chosen = top_k_index.flatten().clamp(0, module.num_experts - 1), top_k_index.shape[1]

    def project(rows: Tensor, name: str) -> Tensor:
        product = by_expert(rows, getattr(module, name), experts, module.is_transposed)
        return product + getattr(module, f"{name}_bias")[experts] if module.has_bias else product

    rows = hidden_states[:, None].expand(-1, chosen, -1).flatten(0, 1)
    rows = (
        module._apply_gate(project(rows, "gate_up_proj"))
        if module.has_gate
        else module.act_fn(project(rows, "up_proj"))
    )
    rows = project(rows, "down_proj")
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, experts)
    return (rows.unflatten(0, (-1, chosen)) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
