"""Writes instance norms as group norms with one channel in each group, for which there are fast kernels.

PyTorch would write them as batch norms of one image that has the channels of the whole batch.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from trtcore._base.operators import named_arguments

aten = torch.ops.aten


def rules_for(traced: GraphModule) -> dict[Any, Callable[..., Any]]:
    """Returns the rule for instance norms if it suits all of a model's. A rule for a composite cannot decline."""
    graphs = (each.graph for each in traced.modules() if isinstance(each, GraphModule))
    norms = (node for graph in graphs for node in graph.nodes if node.target is aten.instance_norm.default)
    return {aten.instance_norm.default: _as_group_norm} if all(map(_is_group_norm, norms)) else {}


def _is_group_norm(node: Node) -> bool:
    given, result = named_arguments(node), node.meta["val"]
    parameters = (given[name].meta["val"] for name in ("weight", "bias") if given[name] is not None)
    return (
        given["use_input_stats"]
        and given["running_mean"] is given["running_var"] is None
        and result.dim() > 2
        and isinstance(result.shape[1], int)
        and result.shape[1] > 0
        and all(each.dtype == result.dtype for each in parameters)
    )


def _as_group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any) -> Tensor:
    *_, epsilon, _ = others
    batch, channels, *sides = x.shape
    return aten.native_group_norm(x.contiguous(), weight, bias, batch, channels, math.prod(sides), channels, epsilon)[0]
