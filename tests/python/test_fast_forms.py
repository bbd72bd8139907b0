"""Networks are written in the forms that TensorRT runs fastest, and give the same results."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn

from layer_support import Layers
from support import DEVICE, INF, agree, agree_over, assert_close, compile_unchecked, ranged
from trtcore._engines.network import deserialize_structure
from trtcore._engines.plan import Plan
from trtcore._engines.tensorrt import TensorRT


def network_of(fast):
    ((plan, _),) = fast._contents.programs[0].engines()
    return deserialize_structure(bytes(Plan.unpack(plan).network)).unpadded()


def layers(fast, kind):
    return [layer for layer in network_of(fast).layers if layer.kind == kind]


@pytest.mark.parametrize(("dtype", "spacing"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7)], ids=str)
def test_gelu_of_every_half(dtype, spacing):
    x = torch.arange(1 << 16).to(torch.int16).view(dtype)
    got = compile_unchecked(F.gelu, x)(x.to(DEVICE)).cpu().double()
    # The formula, since PyTorch's own kernels differ at the infinities and overflow near them.
    want = x.double() * torch.special.ndtr(x.double())
    torch.testing.assert_close(got, want, rtol=1.1 * spacing, atol=5e-6, equal_nan=True)


PAST = torch.ones(6, 6).tril().bool()
MASKS = {
    "all true": (torch.ones(6, 1).bool().expand(2, 1, 6, 6), (False, False)),
    "zeros": (torch.zeros(6).half(), (False, False)),
    "the past": (PAST, (False, True)),
    "the past, added": (torch.zeros(2, 1, 6, 6).half().masked_fill(~PAST, -INF), (False, True)),
    "the future": (PAST.T, (True, False)),
    "the strict past": (PAST.tril(-1), (True, False)),
    "the past of one sequence": (torch.stack([PAST, PAST | True])[:, None], (True, False)),
    "the first row of the past": (PAST[:1], (True, False)),
    "ones": (PAST.half(), (True, False)),
}


@pytest.mark.parametrize(("mask", "masked_and_causal"), MASKS.values(), ids=MASKS)
def test_only_a_needless_mask_is_dropped(mask, masked_and_causal):
    def attend(x):
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), mask.to(x.device).expand(2, 1, 6, 6))

    (layer,) = layers(agree(attend, randn(2, 2, 6, 16).half()), "attention")
    assert (layer.inputs[3] >= 0, layer.attributes["causal"]) == masked_and_causal


@pytest.mark.parametrize("first", [0, 1])
def test_a_mask_from_a_range_of_changing_length(first):
    def attend(x):
        seen = torch.arange(x.shape[2], device=x.device)[None] >= first
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), seen.expand(x.shape[2], -1))

    spec = ranged((1, 2, 2, 16), (1, 2, 4, 16), (1, 2, 9, 16), dtype=torch.float16)
    fast = agree_over(attend, spec, [(randn(1, 2, length, 16).half(),) for length in (2, 7)])
    assert (layers(fast, "attention")[0].inputs[3] >= 0) == bool(first)


class Attention(nn.Module):
    def __init__(self, project, biases=(True, True, True)):
        super().__init__()
        self.project = project
        self.q, self.k, self.v = (nn.Linear(32, 32, bias) for bias in biases)
        self.packed = nn.Linear(32, 96)

    def forward(self, x):
        flat = self.project(self, x)
        heads = [each.view(*each.shape[:2], 2, 16).transpose(1, 2) for each in flat[:3]]
        return F.scaled_dot_product_attention(*heads), heads[1], *flat[3:]


def apart(self, x):
    value = self.v(x)
    return self.q(x), self.k(x), value


def by_vectors(self, x):
    spread = x[..., None] * self.packed.bias[:32]
    return [F.linear(spread, each.bias) for each in (self.q, self.k, self.v)]


PROJECTIONS = {
    "apart": (Attention(apart), 1),
    "without biases": (Attention(apart, [False] * 3), 1),
    "packed": (Attention(lambda self, x: self.packed(x).split(32, 2)), 1),
    "packed in another order": (Attention(lambda self, x: self.packed(x).split(32, 2)[::-1]), 1),
    "with one bias missing": (Attention(apart, [True, False, True]), 3),
    "across two inputs": (Attention(lambda self, x: (self.q(x), self.k(-x), self.v(-x))), 3),
    "with one that is also returned": (Attention(lambda self, x: (*(flat := apart(self, x)), flat[0])), 3),
    # Merged, they would be one matrix product. Apart, each is a sum of terms.
    "by vectors": (Attention(by_vectors), 0),
    "with keys as values": (Attention(lambda self, x: (self.q(x), key := self.k(x), key)), 2),
}


@pytest.mark.parametrize(("model", "products"), PROJECTIONS.values(), ids=PROJECTIONS)
def test_projections_are_merged_where_they_are_alike(model, products):
    assert len(layers(agree(model.half(), randn(2, 5, 32).half()), "matmul")) == products


def test_merged_projections_of_changing_shape():
    spec = ranged((1, 1, 32), (2, 5, 32), (3, 9, 32), dtype=torch.float16)
    agree_over(Attention(apart).half(), spec, [(randn(*sizes, 32).half(),) for sizes in [(1, 1), (3, 2), (1, 9)]])


def test_bert_has_no_mask_and_four_products_a_layer():
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    model = transformers.BertModel(config, add_pooling_layer=False).half()
    spec = ranged((2, 2), (2, 5), (3, 9), example=torch.ones(2, 5).long())
    fast = agree_over(model, spec, [(torch.randint(99, (3, 7)),)])
    assert len(layers(fast, "matmul")) == 4 and layers(fast, "attention")[0].inputs[3] < 0


@pytest.mark.parametrize("approximate", ["none", "tanh"])
@pytest.mark.gpu
@torch.no_grad()
def test_new_sizes_of_a_transformers_block_compile_no_kernel(approximate, monkeypatch):
    stores, create_context = [], TensorRT.create_context
    monkeypatch.setattr(TensorRT, "create_context", lambda *args: stores.append(args[-1]) or create_context(*args))
    block = nn.Sequential(nn.LayerNorm(768), nn.Linear(768, 3072), nn.GELU(approximate), nn.Linear(3072, 768))
    block = block.to(DEVICE).half()
    fast = compile_unchecked(block, ranged((1, 16, 768), (8, 128, 768), (32, 512, 768), dtype=torch.half)).warmup()
    before = len(bytes(stores[0].serialize()))
    for size in [(8, 120), (8, 121), (1, 17)]:
        x = randn(*size, 768).to(DEVICE).half()
        assert_close(fast(x), block(x))
    assert len(bytes(stores[0].serialize())) == before


def test_rows_are_transposed_once_around_norms_and_products():
    def block(x, weight):
        turned = F.gelu(F.linear(F.layer_norm(x.transpose(0, 1), [8]), weight, torch.ones(8, device=x.device)))
        return turned.transpose(0, 1) + x, turned

    assert len(layers(agree(block, randn(3, 5, 8), randn(8, 8)), "permute")) == 1


def test_work_on_transposed_products():
    def forms(x, weight, other):
        y = (x @ weight).permute(1, 2, 0, 3)
        turned = (x @ weight.T).permute(2, 0, 1, 3)
        return (
            [
                y + other,
                other - y,
                y * other[:, :1],
                y.half(),
                y > 0,
                y.relu().permute(2, 0, 1, 3),
                y + turned,
                y + y.mT,
            ],
            [F.layer_norm(each, [3], weight[0], weight[1]) for each in (y, turned)],
            [F.layer_norm(y, [3, 3], weight), y @ weight, turned @ weight, y @ other],
        )

    agree(forms, randn(3, 3, 3, 3), randn(3, 3), randn(3, 3, 3, 3))


@pytest.mark.parametrize(("optimal", "ceilings"), [([1, 6], [[1, 8], [9, 8]]), ([2, 6], []), ([1], [])])
def test_a_profile_for_one_row_takes_nothing_else(optimal, ceilings):
    spec = ranged((1, 8), [(rows, 8) for rows in optimal], (9, 8))
    fast = agree_over(nn.Linear(8, 4), spec, [(randn(rows, 8),) for rows in (1, 2, 9, 1)])
    assert list(network_of(fast).inputs[0].ceilings) == ceilings


GELUS = {
    "tanh": (lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3))), True),
    "tanh, factored": (lambda x: x * 0.5 * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), True),
    "erf": (lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2, True),
    "another constant": (lambda x: 0.5 * x * (1 + torch.tanh(0.79788 * (x + 0.0447 * x**3))), False),
    "two variables": (lambda x: x.flip(0) * (1 + torch.erf(x / 2**0.5)) / 2, False),
}


@pytest.mark.parametrize(("formula", "is_gelu"), GELUS.values(), ids=GELUS)
def test_a_gelu_that_is_spelled_out_becomes_the_operator(formula, is_gelu):
    fast = agree(lambda x: formula(x * 3), randn(4, 64))
    assert any("GELU" in each.attributes["function"] for each in layers(fast, "activation")) == is_gelu


@pytest.mark.parametrize(("window", "is_dropped"), [(600, True), (100, False)])
def test_a_large_mask_is_folded_only_if_it_can_be_dropped(window, is_dropped):
    def attend(x):
        places = torch.arange(600, device=x.device)
        return F.scaled_dot_product_attention(
            x, x, x, (places <= places[:, None]) & (places > places[:, None] - window)
        )

    fast = agree(attend, randn(1, 1, 600, 16).half())
    assert layers(fast, "attention")[0].attributes["causal"] == is_dropped
    assert all(each.attributes["shape"][-2:] != [600, 600] for each in layers(fast, "constant"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("affine", [True, False])
def test_a_half_group_norm_keeps_its_statistics_in_float32(affine, dtype):
    norm = nn.GroupNorm(4, 32, affine=affine).to(dtype)
    for each in norm.parameters():
        nn.init.uniform_(each, -1, 1)
    # The squares of the first image overflow float16, and the mean of the second is far above its deviation.
    x = torch.stack([randn(32, 48, 40) * 3000, randn(32, 48, 40) + 30]).to(dtype)
    fast = compile_unchecked(nn.Sequential(norm, nn.SiLU()), x)
    assert layers(fast, "group_normalization")
    assert_close(fast(x.to(DEVICE)), F.silu(norm.float()(x.float())).detach().to(dtype))


def test_a_norm_of_pixels_and_a_modulated_norm():
    def model(image, step):
        shift, scale, gate = (step * 2)[:, :, None, None].chunk(3, 1)
        normal = F.layer_norm(image.movedim(1, -1), [8], step[0, :8], step[1, :8]).movedim(-1, 1)
        return gate * (normal * (1 + scale) + shift)

    fast = agree(model, randn(2, 8, 20, 20), randn(2, 24))
    assert len(layers(fast, "cumulative")) == 1 and layers(fast, "normalization")[0].attributes["axes"] == [1]


def padded_batch_attention(x, shown):
    """Attention under a square mask that is made as transformers makes it."""
    rows = torch.arange(x.shape[2], device=x.device)[:, None] >= 0
    return F.scaled_dot_product_attention(x, x, x, (rows & shown[:, None, None]).expand(-1, 1, x.shape[2], -1))


def test_a_mask_of_equal_rows_is_cut_to_one_and_still_hides_its_keys():
    x, shown = torch.randn(2, 2, 12, 16).half(), torch.arange(12) < torch.tensor([[5], [12]])
    net = Layers(padded_batch_attention, x, shown)
    (any_key,) = net.in_tensorrt("Reduce")
    assert tuple(any_key.get_input(0).shape) == (2, 1, 1, 12)
    agree(padded_batch_attention, x, shown)


REDUCTIONS = {
    "any": lambda x, axes: x.isinf().any(axes),
    "count": lambda x, axes: (x > 0).sum(axes),
    "sum": lambda x, axes: x.clamp(-9, 9).sum(axes, keepdim=True),
    "mean": lambda x, axes: x.clamp(-9, 9).mean(axes),
    "least": lambda x, axes: x.amin(axes),
}


@pytest.mark.parametrize("reduction", REDUCTIONS.values(), ids=REDUCTIONS)
@pytest.mark.parametrize(("axes", "steps"), [((0, 1, 2), 2), ((1, 2), 2), ((0, 1), 1), ((0, 2), 1)], ids=str)
def test_a_long_reduction_takes_its_last_axis_first(reduction, axes, steps):
    x = randn(3, 200, 400).half()
    x[1, 7, 5] = INF
    fast = agree(lambda x: reduction(x, axes), x)
    assert {tuple(each.attributes["axes"]) for each in layers(fast, "reduce")} == {axes, *[(2,)] * (steps - 1)}


def test_the_pixels_of_an_image_are_reduced_in_one_step():
    assert len(layers(agree(lambda x: x.mean((2, 3)), randn(1, 2, 200, 400)), "reduce")) == 1


def test_two_steps_do_not_round_or_overflow_between_them():
    x = torch.tensor([300.25, -300.0]).repeat(100)[:, None].expand(200, 400).half()
    assert compile_unchecked(torch.sum, x)(x.to(DEVICE)).item() == 10000


@pytest.mark.parametrize("least", [0, 1])
def test_a_long_reduction_over_a_range(least):
    spec = ranged((1, least, 400), (2, 100, 400), (3, 200, 400))
    calls = [(randn(*sizes, 400),) for sizes in [(1, least), (3, 77), (2, 200)]]
    agree_over(lambda x: (x.mean((1, 2)), (x > 4).any()), spec, calls)


def gathering(axis, index_shape, result_shape, order=None):
    """Returns a gather by constant indices below 5, which are expanded to the result's shape."""
    index = torch.randint(5, index_shape)
    return lambda x: x.gather(axis, index.to(x.device).expand(result_shape)).permute(order or (0, 1, 2, 3))


# The shape of the source, the arguments of `gathering`, and the shapes that TensorRT's one lookup should read.
# Smaller expansions would be folded.
LOOKUPS = {
    "in each row": ((16, 12, 32, 64), (-1, (32, 48), (16, 12, 32, 48)), [(16, 12, 2048), (1536,)]),
    "transposed": ((16, 12, 32, 64), (3, (1, 32, 48), (16, 12, 32, 48), (0, 1, -1, 2)), [(16, 12, 2048), (1536,)]),
    "heads moved": ((16, 12, 32, 64), (3, (32, 48), (16, 12, 32, 48), (0, 2, 1, 3)), [(16, 12, 2048), (1536,)]),
    "in each column": ((16, 12, 7, 64), (2, (32, 64), (16, 12, 32, 64)), [(16, 12, 448), (2048,)]),
    "three axes": ((16, 12, 7, 64), (2, (12, 32, 64), (16, 12, 32, 64), (0, 3, 1, 2)), [(16, 5376), (24576,)]),
    "whole rows": ((16, 12, 7, 64), (2, (12, 32, 1), (16, 12, 32, 64)), [(16, 84, 64), (384,)]),
    "one axis": ((16, 12, 32, 64), (1, (20, 1, 1), (16, 20, 32, 64)), [(16, 12, 32, 64), (20,)]),
    "shared between": ((16, 12, 32, 64), (3, (16, 1, 32, 48), (16, 12, 32, 48)), None),
    "a corner": ((17, 12, 33, 64), (3, (32, 48), (16, 12, 32, 48)), None),
}


@pytest.mark.parametrize(("shape", "arguments", "read"), LOOKUPS.values(), ids=LOOKUPS)
def test_a_gather_that_expands_constant_indices_is_one_flat_lookup(shape, arguments, read):
    model = gathering(*arguments)
    fast = agree(model, randn(shape))
    assert len(layers(fast, "gather_elements")) == (read is None)
    if read:
        assert Layers(model, randn(shape)).operand_shapes("Gather") == [read]
