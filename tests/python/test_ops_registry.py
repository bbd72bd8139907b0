"""Every converter runs at least once, called by its exact overload, so that a run on a GPU covers them all.

Arguments are chosen by their name or type in the operator's schema. A new converter that needs others gets a line
in SPECIAL.
"""

import fnmatch
import re

import pytest
import torch
from torch import rand, randint, tensor

from op_support import agree_on_each
from trtcore._base import _C
from trtcore._base.operators import op_name
from trtcore._frontends.pytorch import core_graph as lowering
from trtcore._frontends.pytorch import simplify

CONVERTED = sorted(name.removeprefix("aten.") for name in _C.converted_ops())
ENGINES = 8


def values(*shape):
    """Distinct multiples of 1/128, so that there are no ties and products are exact in TF32."""
    count = torch.Size(shape).numel()
    return ((torch.randperm(max(count, 127))[:count] + 1) / 128).view(shape)


def axes_of(name):
    return int(found[1]) if (found := re.search(r"(\d)d", name)) else 2


def image(name):
    return values(2, 2, *[4] * axes_of(name))


def recurrent(gates):
    weights = [values(2 * gates, 4), values(2 * gates, 2), values(2 * gates), values(2 * gates)]
    state = [values(1, 3, 2), values(1, 3, 2)] if gates == 4 else values(1, 3, 2)
    flags = {"has_biases": True, "train": False, "bidirectional": False, "batch_first": False}
    return {"input": values(2, 3, 4), "hx": state, "params": weights, "num_layers": 1, "dropout": 0.0, **flags}


def by_name():
    return {
        "dim": 1,
        "dims": [1, 0],
        "size": [4, 3],
        "index": tensor([[0, 2], [3, 1]]),
        "condition": rand(3, 4) > 0.5,
        "mask": rand(3, 4) > 0.5,
        "tensors": [values(3, 4), values(2, 4)],
        "eps": 1e-3,
        "rounding_mode": "floor",
        "stable": True,
    }


BY_TYPE = {"Tensor": lambda: values(3, 4), "number": lambda: 2, "int": lambda: 2, "float": lambda: 0.1, "bool": bool}
SPECIAL = {
    "bitwise_* __?shift__*": lambda name: {"Tensor": randint(0, 9, (3, 4))},
    "acosh": lambda name: {"self": values(3, 4) + 1},
    "all.dims any.dims squeeze.dims sum.dim_IntList mean.dim": lambda name: {"dim": [1]},
    "clamp": lambda name: {"min": 0.25, "max": 0.5},
    "clamp.Tensor": lambda name: {"max": values(4)},
    "masked_fill.Tensor fill.Tensor": lambda name: {"value": tensor(3.0)},
    "arange.start arange.start_step": lambda name: {"end": 7},
    "expand": lambda name: {"size": [2, 3, 4]},
    "repeat": lambda name: {"repeats": [2, 1]},
    "select.int": lambda name: {"index": -1},
    "select_scatter": lambda name: {"index": 1, "src": values(3)},
    "slice.Tensor": lambda name: {"start": 1},
    "slice_scatter": lambda name: {"start": 1, "src": values(2, 4)},
    "split_with_sizes": lambda name: {"split_sizes": [1, 2]},
    "view.dtype": lambda name: {"self": randint(0, 999, (4,)), "dtype": torch.int32},
    "_to_copy": lambda name: {"dtype": torch.float16},
    "as_strided*": lambda name: {"size": [2, 2], "stride": [1, 3], "src": values(2, 2)},
    "empty_strided": lambda name: {"stride": [3, 1]},
    "empty_permuted": lambda name: {"physical_layout": [1, 0]},
    "diagonal_scatter": lambda name: {"src": values(3)},
    "unfold": lambda name: {"dimension": 1, "size": 2},
    "index.Tensor index_put": lambda name: {"indices": [tensor([2, 0])], "values": values(4)},
    "index_copy": lambda name: {"index": tensor([1, 2, 3, 0])},
    "index_select index_add index_reduce": lambda name: {"index": tensor([1, 1, 3, 0]), "reduce": "amax"},
    "scatter.*": lambda name: {"reduce": "multiply"},
    "scatter_reduce.two": lambda name: {"reduce": "prod"},
    "embedding _embedding_bag*": lambda name: {"indices": tensor([2, 0, 1]), "offsets": tensor([0, 2])},
    "bucketize.* searchsorted.*": lambda name: dict.fromkeys(["boundaries", "sorted_sequence"], tensor([0.2, 0.6, 3])),
    "repeat_interleave.Tensor": lambda name: {"repeats": tensor([2, 0, 1]), "output_size": 3},
    "mm matmul addmm dot": lambda name: {"Tensor": values(4) if name == "dot" else values(3, 3)},
    "bmm baddbmm": lambda name: {"Tensor": values(2, 3, 3)},
    "mv": lambda name: {"vec": values(4)},
    "native_layer_norm": lambda name: {"normalized_shape": [4]},
    "native_group_norm": lambda name: {"input": values(2, 4, 3), "N": 2, "C": 4, "HxW": 3},
    "_native_batch_norm*": lambda name: {"running_mean": values(4), "running_var": values(4), "training": True},
    "convolution": lambda name: {"Tensor": values(2, 2, 3, 3), "List[int]": [1, 1], "groups": 1},
    "*_pool?d*": lambda name: {"self": image(name), "List[int]": [3] * axes_of(name)},
    "*upsample*": lambda name: {"Tensor": image(name), "output_size": [7] * axes_of(name)},
    "grid_sampler*": lambda name: {
        "input": image(name),
        "grid": image(name).movedim(1, -1)[..., [0, 1, 0][: axes_of(name)]],
        "int": 0,
    },
    "*_pad?d pad constant_pad_nd _pad_circular": lambda name: {
        "self": image(name),
        "List[int]": [1, 2] * axes_of(name),
    },
    "scaled_dot_product_attention": lambda name: {"Tensor": values(1, 2, 3, 16)},
    "lstm.*": lambda name: recurrent(4),
    "gru.*": lambda name: recurrent(3),
    "rnn_*": lambda name: recurrent(1),
}
# Export decomposes a direct call of these whatever its table says. Their .vec overloads have the same converter.
REWRITTEN_BY_EXPORT = {"upsample_bilinear2d", "upsample_bicubic2d"}
# Their other results serve the backward pass, and differ between PyTorch's own devices.
FIRST_RESULT_ONLY = ("_embedding_bag", "_native_batch_norm_legit_no_training")


def arguments_for(name, schema):
    special = {}
    for patterns, make in SPECIAL.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            special |= make(name)
    chosen = {}
    for argument in schema.arguments:
        kind = str(argument.type)
        if argument.name in special:
            chosen[argument.name] = special[argument.name]
        elif argument.has_default_value():
            continue
        elif kind in special:
            chosen[argument.name] = special[kind].flip(-1) if kind == "Tensor" and chosen else special[kind]
        elif argument.name in by_name():
            chosen[argument.name] = by_name()[argument.name]
        else:
            chosen[argument.name] = None if kind.startswith("Optional") else BY_TYPE[kind]()
    return chosen


def case_for(name, inputs):
    """Appends the tensors that the case reads to `inputs`."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    leaves, tree = torch.utils._pytree.tree_flatten(arguments_for(name, operator._schema))
    places = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            places[index] = len(inputs)
            inputs.append(leaf.contiguous())

    def case(*given):
        filled = [given[places[index]] if index in places else leaf for index, leaf in enumerate(leaves)]
        result = operator(**torch.utils._pytree.tree_unflatten(filled, tree))
        if name.startswith("empty"):
            return result.isnan() & False
        return result[0] if name.startswith(FIRST_RESULT_ONLY) else result

    case.label = name
    return case


@pytest.mark.parametrize("share", range(ENGINES))
def test_every_converter_runs(share, monkeypatch):
    lowered, add_node = set(), lowering.CoreGraph._add_node

    def recording(self, node, example):
        lowered.add(op_name(node.target).removeprefix("aten."))
        add_node(self, node, example)

    monkeypatch.setattr(lowering.CoreGraph, "_add_node", recording)
    monkeypatch.setattr(simplify, "_is_foldable", lambda node, constants: False)
    names, inputs = CONVERTED[share::ENGINES], []
    agree_on_each([case_for(name, inputs) for name in names], *inputs)
    assert set(names) - lowered - REWRITTEN_BY_EXPORT == set()
