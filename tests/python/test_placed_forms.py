"""The results and the stages of modules whose heavy operators run outside TensorRT."""

import collections
import copy
import io
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trtcore
from placement_support import Block, Mobile, image, placing, tokens
from support import DEVICE, agree, assert_close, compile_unchecked, on_device, relative_error
from trtcore._engines.network import deserialize_structure
from trtcore._engines.plan import Plan
from trtcore._runtime.kernel_operators import KERNELS
from trtcore._runtime.module import contents_of

pytestmark = pytest.mark.filterwarnings("error:RNN module weights")
ATTENTION = "aten.scaled_dot_product_attention"


def placed(model, *inputs, kinds=(), **options):
    with placing(*kinds):
        return agree(model, *inputs, **options)


def counts(fast):
    return collections.Counter(each.op for each in fast.report.placements)


def layers(fast):
    """The kinds of the layers of each engine."""
    networks = (deserialize_structure(bytes(Plan.unpack(plan).network)) for plan, _ in contents_of(fast).engines())
    return [[layer.kind for layer in each.layers] for each in networks]


@pytest.mark.parametrize("kinds", [["attention"], ["product"], []], ids=["attention", "products", "both"])
@pytest.mark.parametrize(
    "block", [Block(), Block(2, nn.ReLU(), causal=True), Block(1, nn.GELU())], ids=["plain", "grouped", "one-key-head"]
)
def test_transformer_blocks(block, kinds):
    found = counts(placed(block, tokens(), kinds=kinds))
    assert found[ATTENTION] == (kinds != ["product"]) and bool(found["aten.linear"]) == (kinds != ["attention"])


def test_no_engine_moves_the_heads_of_placed_attention():
    fast = placed(nn.Sequential(Block(), Block()).half(), tokens(torch.half), kinds=["attention"])
    assert len(fast.report.engines) == 3 and not {"permute", "slice"} & {kind for x in layers(fast) for kind in x}


def test_no_engine_stands_between_operators_that_are_all_placed():
    # Only the norm and the two residual sums are left.
    assert len(placed(Block().half(), tokens(torch.half), kinds=["attention", "product"]).report.engines) == 3


def test_multihead_attention_needs_no_transposition():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, norm_first=True)
    fast = placed(layer, tokens(), kinds=["attention"])
    assert counts(fast)[ATTENTION] == 1 and "permute" not in layers(fast)[1]


WRITTEN_OUT = {
    "scaled scores": (lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, True),
    "float32 softmax": (lambda q, k, v: ((q * 0.5) @ k.mT * 0.5).float().softmax(3).to(q.dtype) @ v[..., :8], True),
    "merged heads": (lambda q, k, v: torch.bmm((q[0] @ k[0].mT * 0.25).softmax(2), v[0]), True),
    "another axis": (lambda q, k, v: (q @ k.mT / 4).softmax(-2) @ v, False),
    "scaled weights": (lambda q, k, v: (q @ k.mT / 4).softmax(-1) * 2 @ v, False),
    "shared keys": (lambda q, k, v: (q @ k[:1].mT / 4).softmax(-1) @ v, False),
    "weights returned": (lambda q, k, v: ((weights := (q @ k.mT / 4).softmax(-1)) @ v, weights), False),
    "masked": (lambda q, k, v: (q @ k.mT / 4 + k[..., 0, None].mT).softmax(-1) @ v, False),
}


@pytest.mark.parametrize(("attend", "is_placed"), WRITTEN_OUT.values(), ids=WRITTEN_OUT)
def test_attention_that_the_model_writes_out(attend, is_placed):
    fast = placed(attend, torch.randn(2, 4, 40, 16).half(), *torch.randn(2, 2, 4, 48, 16).half(), kinds=["attention"])
    assert len(fast.report.placements) == is_placed


def test_heads_that_the_model_repeats_are_not_copied():
    def attend(query, pairs):
        key, value = pairs[:, :, :, None].expand(-1, -1, -1, 2, -1, -1).flatten(2, 3)
        return F.scaled_dot_product_attention(query.transpose(1, 2), key, value).transpose(1, 2).flatten(2) + 1

    fast = placed(attend, torch.randn(2, 40, 4, 16).half(), torch.randn(2, 2, 2, 40, 16).half())
    assert counts(fast)[ATTENTION] == 1 and len(fast.report.engines) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", [(2, 1, 1, 40), (40, 40), (2, 4, 40, 40)])
def test_masks_and_rows_that_see_nothing(shape, dtype):
    mask = torch.rand(shape) > 0.3
    mask[0] = False
    for each in mask, torch.randn(shape).masked_fill(~mask, -torch.inf).to(dtype):
        assert counts(placed(Block().to(dtype), tokens(dtype), each, kinds=["attention"]))[ATTENTION] == 1


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 32), (torch.half, 32), (torch.half, 30), (torch.bfloat16, 32)]
)
@pytest.mark.parametrize("kinds", [["depthwise"], ["convolution", "pooling"], []], ids=["depthwise", "others", "all"])
def test_convolutions_and_pooling(kinds, dtype, width):
    fast = placed(Mobile(width).to(dtype), image(width, dtype), kinds=kinds)
    assert len(fast.report.placements) == {1: 1, 2: 4, 0: 5}[len(kinds)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("sides", [(1500,), (26, 30), (6, 10, 12)], ids=["sound", "image", "volume"])
def test_ordinary_and_transposed_convolutions_along_any_axes(sides, dtype):
    ordinary, transposed = (getattr(nn, f"{name}{len(sides)}d") for name in ("Conv", "ConvTranspose"))
    model = nn.Sequential(
        *(ordinary(16, 32, 3, padding=2, dilation=2), nn.ReLU(), ordinary(32, 16, 1), nn.ReLU()),
        *(ordinary(16, 30, 3, 2, 1, groups=2), nn.GELU(), transposed(30, 16, 3, 2, 1, 1, groups=2), nn.ReLU()),
        *(transposed(16, 16, 1, bias=False), ordinary(16, 16, 3, groups=16, bias=False)),
    )
    x = torch.randn(2, 16, *sides).to(dtype)
    x.view(-1)[100] = torch.nan
    assert len(placed(model.to(dtype), x).report.placements) == 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_group_norm_takes_its_activation_with_it(dtype):
    model = nn.Sequential(nn.Conv2d(32, 40, 1), nn.GroupNorm(4, 40), nn.SiLU(), nn.Conv2d(40, 8, 1)).to(dtype)
    fast = placed(model, image(dtype=dtype), kinds=["norm"])
    assert [each.kernel for each in fast.report.placements] == ["trtcore"] and "activation" not in layers(fast)[1]


@pytest.mark.parametrize("shape", [(2, 32, 900), (2, 32, 4, 10, 12)], ids=["sound", "volume"])
def test_a_group_norm_along_any_axes(shape):
    assert len(placed(nn.GroupNorm(4, 32).half(), torch.randn(shape).half()).report.placements) == 1


def kernels(fast):
    """The names of trtcore's operators that a module calls, besides its engines."""
    targets = (node.target for node in contents_of(fast).programs[0].graph.graph.nodes)
    return [each._opname for each in targets if each in KERNELS]


SUMS = {
    "plain": (lambda f, x, y: f(x) + y, 1),
    "rows in another order": (lambda f, x, y: F.gelu(y.transpose(0, 1) + f(x.transpose(0, 1))), 1),
    "only the residual in another order": (lambda f, x, y: f(x).view(40, 2, 64) + y.transpose(0, 1), 1),
    "a later residual": (lambda f, x, y: (f(x).flatten() + y.sin().flatten()).relu().view(-1, 8), 1),
    "two products": (lambda f, x, y: f(x) + f(y), 1),
    "its own input": (lambda f, x, y: F.silu(x + f(x)), 1),
    "a sum that is returned too": (lambda f, x, y: ((z := f(x) + y), z.relu()), 1),
    "weights by rows": (lambda f, x, y: torch.addmm(f.bias, x.view(80, 64), f.weight) + y.view(80, 64), 1),
    "a product that is returned too": (lambda f, x, y: ((z := f(x)), z + y), 0),
    "twice itself": (lambda f, x, y: (z := f(x)) + z, 0),
    "a scaled term": (lambda f, x, y: f(x).add(y, alpha=2), 0),
    "a broadcast term": (lambda f, x, y: f(x) + y[:1], 0),
    "a wider term": (lambda f, x, y: (f(x) + y.float()).half(), 0),
}


@pytest.mark.parametrize(("function", "count"), SUMS.values(), ids=SUMS)
def test_a_product_takes_the_sum_that_alone_reads_it(function, count):
    linear = nn.Linear(64, 64).half().requires_grad_(False)
    fast = placed(lambda x, y: function(linear, x, y), tokens(torch.half), tokens(torch.half), kinds=["fused"])
    assert kernels(fast) == ["fused_linear"] * count


class Bottleneck(nn.Module):
    def __init__(self, convolution):
        super().__init__()
        self.enter, self.leave, self.shortcut = (
            convolution(3, 32, 5, 2, 2),
            convolution(32, 48, 1),
            convolution(3, 48, 2, 2),
        )

    def forward(self, x):
        return (self.leave(F.silu(self.enter(x))) + self.shortcut(x)).relu()


@pytest.mark.parametrize(("convolution", "sides", "firsts"), [(nn.Conv2d, (40, 36), 2), (nn.Conv1d, (400,), 0)])
def test_an_image_goes_through_trtcores_kernels(convolution, sides, firsts):
    x = torch.randn(2, 3, *sides).half()
    fast = placed(Bottleneck(convolution).half(), x, kinds=["first", "fused"])
    assert kernels(fast) == ["first_convolution"] * firsts + ["fused_linear"]
    assert_close(torch.export.export(fast, (on_device(x),)).module()(on_device(x)), fast(on_device(x)))


@pytest.mark.parametrize(
    ("last", "count"),
    [
        (nn.Conv2d(32, 3, 3, padding=1), 1),
        (nn.Conv2d(32, 7, 1, bias=False), 1),
        (nn.Conv2d(32, 3, 3, stride=2), 0),
        (nn.Conv2d(32, 3, 3, dilation=2), 0),
        (nn.Conv2d(32, 4, 3, groups=2), 0),
        (nn.ConvTranspose2d(32, 3, 3), 0),
    ],
    ids=str,
)
def test_a_convolution_with_few_filters(last, count):
    fast = placed(
        nn.Sequential(nn.Conv2d(32, 32, 1), last, nn.Tanh()).half(), x := image(dtype=torch.half), kinds=["last"]
    )
    assert kernels(fast) == ["last_convolution"] * count
    assert_close(torch.export.export(fast, (on_device(x),)).module()(on_device(x)), fast(on_device(x)))


@pytest.mark.parametrize(("dtype", "width"), [(torch.half, 32), (torch.half, 21), (torch.float32, 32)])
@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"size": (50, 47), "align_corners": True}, 1),
        ({"scale_factor": (2, 0.5)}, 1),
        ({"scale_factor": (2, 1.55)}, 0),
        ({"size": (34, 30)}, 0),
    ],
    ids=str,
)
def test_bilinear_resizing(options, count, dtype, width):
    def model(x):
        return F.interpolate(x.float().sin().to(dtype), mode="bilinear", **options)

    fast = placed(model, x := image(width, dtype))
    assert kernels(fast) == ["bilinear_resize"] * count
    assert_close(torch.export.export(fast, (on_device(x),)).module()(on_device(x)), fast(on_device(x)))


def shuffled(x):
    return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


JOINS = {
    "joined": (lambda a, b: torch.cat([a, b], -3), 0),
    "split": (lambda a, b: torch.cat([*a.split([7, 23], 1)[::-1], b[:, 10:], b[:, :20:2]], 1), 0),
    "shuffled": (lambda a, b: torch.cat(shuffled(torch.cat([a, b], 1)).chunk(2, 1)[::-1], 1), 1),
    "shuffled after a cut": (lambda a, b: torch.cat([shuffled(a[:, :20]), a[:, 20:], b], 1), None),
    "with the channels first": (lambda a, b: torch.cat([a, b.flip(0, 2)], 1), None),
    "along the batch": (lambda a, b: torch.cat([a, b]).reshape(2, 60, 34, 30), None),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
@pytest.mark.parametrize(("join", "transpositions"), JOINS.values(), ids=JOINS)
def test_images_that_cross_as_rows_are_joined_and_split_as_rows(join, transpositions, dtype):
    first, second, last = (nn.Conv2d(width, 30, 1).to(dtype).requires_grad_(False) for width in (32, 32, 60))
    fast = placed(lambda x: last(join(first(x), second(x))), image(dtype=dtype), kinds=["convolution"])
    assert transpositions in (None, layers(fast)[1].count("permute"))


MEANS = {
    "pooling": (lambda x: x * F.adaptive_avg_pool2d(x, 1), 1),
    "the last axes": (lambda x: x.mean((-1, 2)), 1),
    "the first axes": (lambda x: x.mean((0, 1)), 0),
    "all axes": (lambda x: x.mean(None, keepdim=True), 0),
    "a grid": (lambda x: F.adaptive_avg_pool2d(x, (1, 2)), 0),
    "a wider result": (lambda x: x.mean((2, 3), dtype=torch.float32).half(), 0),
}


@pytest.mark.parametrize(("function", "count"), MEANS.values(), ids=MEANS)
def test_the_mean_of_pixels(function, count):
    fast = placed(function, x := torch.randn(24, 24, 24, 24).half() + 1)
    assert kernels(fast) == ["pixel_mean"] * count
    assert_close(torch.export.export(fast, (on_device(x),)).module()(on_device(x)), fast(on_device(x)))


MAXIMA = {
    "pooling": (lambda x: x * F.adaptive_max_pool2d(x, 1), 1),
    "the last axes": (lambda x: x.amax((-1, 2), keepdim=True), 1),
    "the channels": (lambda x: x.amax((1, 2)), 0),
    "all axes": (lambda x: x.amax(), 0),
    "with its place": (lambda x: F.adaptive_max_pool2d(x, 1, return_indices=True), 0),
    "an image with no batch": (lambda x: F.adaptive_max_pool2d(x.flatten(0, 1), 1), 0),
    "of tokens": (lambda x: x.flatten(2).max(2).values, 0),
}


@pytest.mark.parametrize(("function", "count"), MAXIMA.values(), ids=MAXIMA)
def test_the_maximum_of_pixels(function, count):
    fast = placed(function, x := torch.randn(24, 24, 24, 24).half())
    assert kernels(fast) == ["pixel_max"] * count
    assert_close(torch.export.export(fast, (on_device(x),)).module()(on_device(x)), fast(on_device(x)))


@pytest.mark.parametrize(
    ("convolution", "shape", "pool", "kernel"),
    [
        (nn.Conv1d, (2, 8, 3000), lambda x: x.max(2).values, "pixel_max"),
        (nn.Conv1d, (2, 8, 3000), lambda x: x.mean(-1, keepdim=True), "pixel_mean"),
        (nn.Conv3d, (2, 8, 10, 15, 20), nn.AdaptiveMaxPool3d(1), "pixel_max"),
        (nn.Conv3d, (2, 8, 10, 15, 20), nn.AdaptiveAvgPool3d(1), "pixel_mean"),
    ],
)
def test_global_pooling_after_a_convolution_along_any_axes(convolution, shape, pool, kernel):
    first = convolution(8, 32, 1).half().requires_grad_(False)
    assert kernels(placed(lambda x: pool(first(x).relu()), torch.randn(shape).half(), kinds=["pooling"])) == [kernel]


@pytest.mark.parametrize(("dtype", "engines"), [(torch.half, 0), (torch.float32, 1)])
def test_an_activation_is_taken_from_behind_a_transposition(dtype, engines):
    depthwise = nn.Conv2d(64, 64, 3, padding=1, groups=64).to(dtype).requires_grad_(False)

    def model(x):
        return F.gelu(depthwise(x.mT.unflatten(2, (16, 16))).flatten(2).mT)

    fast = placed(model, torch.randn(2, 256, 64).to(dtype))
    assert kernels(fast) == ["depthwise_convolution"] and len(fast.report.engines) == engines


@pytest.mark.parametrize(
    ("layer", "names"),
    [
        (nn.LSTM(16, 64, 2, batch_first=True, bidirectional=True), ["lstm"]),
        (nn.GRU(16, 128, bias=False), ["gru"]),
        (nn.GRU(16, 96), []),
    ],
    ids=str,
)
def test_half_recurrent_layers_run_in_trtcores_kernel_if_they_fit(layer, names):
    fast = placed(layer.half(), x := torch.randn(6, 7, 16).half())
    assert len(fast.report.placements) == 1 and kernels(fast) == names
    scripted = torch.jit.load(io.BytesIO(torch.jit.script(fast).save_to_buffer()))
    for each in scripted, pickle.loads(pickle.dumps(fast)), torch.export.export(fast, (on_device(x),)).module():
        assert_close(each(on_device(x)), fast(on_device(x)))


def test_a_nan_passes_a_convolution_and_its_relu():
    model, x = (
        nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU()).half(),
        image(dtype=torch.half),
    )
    x[0, 0, 9, 9] = torch.nan
    assert len(placed(model, x).report.placements) == 2


def test_half_images_cross_with_their_channels_last():
    first, second = layers(placed(Mobile().half(), image(dtype=torch.half), kinds=["depthwise"]))
    assert first.count("to_channels_last") == 1 and second.count("from_channels_last") == 2
    assert "permute" not in first + second


TOKENS = {
    "pixels": (lambda x: x.flatten(2).mT, ["permute", "reshape"]),
    "all pixels": (lambda x: x.movedim(1, -1).flatten(0, 2), ["permute", "reshape"]),
    "channels": (lambda x: x.flatten(2), ["reshape"]),
    "columns first": (lambda x: x.mT.flatten(2).mT, ["permute", "reshape", "permute"]),
}


@pytest.mark.parametrize(("as_tokens", "moves"), TOKENS.values(), ids=TOKENS)
def test_a_placed_image_is_transposed_before_it_is_flattened(as_tokens, moves):
    depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32).half().requires_grad_(False)
    fast = placed(lambda x: as_tokens(depthwise(x)).sin(), image(dtype=torch.half), kinds=["depthwise"])
    assert [kind for kind in layers(fast)[-1] if kind in ("permute", "reshape")] == moves


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(16, 64, 2, batch_first=True),
        nn.LSTM(16, 64, 2, bidirectional=True, proj_size=32),
        nn.GRU(16, 64, bias=False),
        nn.RNN(16, 128, nonlinearity="relu", batch_first=True),
    ],
    ids=str,
)
def test_recurrent_layers(layer):
    assert len(placed(layer, torch.randn(6, 7, 16)).report.placements) == 1


def test_lower_precision_reaches_placed_operators():
    model, x = nn.Sequential(Block(), Block()).eval(), tokens()
    with placing("attention", "product"):
        fast = trtcore.compile(model, x, precision=torch.float16, cache=False)
    constants = [each for each in contents_of(fast).programs[0].graph.buffers() if each.is_floating_point()]
    assert counts(fast)["aten.linear"] == 8 and {each.dtype for each in constants} == {torch.float16}
    assert 0 < relative_error(fast(on_device(x)), model(x)) < 2e-3


def test_results_own_their_memory_and_inputs_may_have_any_strides():
    linear = nn.Linear(64, 64).eval().requires_grad_(False)

    def model(x):
        y = linear(x[1:])
        return y, y.clone(), y.mT.clone(), x[0] + 1

    fast = placed(model, torch.randn(3, 40, 64))
    x = torch.randn(5, 64, 80)[2:, :, ::2].mT
    results = fast(torch.empty(5, 64, 80, device=DEVICE)[2:, :, ::2].mT.copy_(x))
    assert_close(results, model(x))
    assert counts(fast) == {"aten.linear": 1} and len({each.untyped_storage().data_ptr() for each in results}) == 4


@pytest.mark.parametrize("seed", range(3))
def test_random_rearrangements_between_products(seed):
    choose, weights = random.Random(seed), torch.randn(256, 256) / 8

    def rearranged(x, steps):
        for step in steps:
            x = step(x)
        return x @ weights[: x.shape[-1], :96]

    moves = [
        lambda x: x.movedim(0, -1),
        lambda x: x.transpose(0, 1),
        lambda x: x.flatten(0, 1).unflatten(0, (-1, 2)),
        lambda x: x.reshape(x.shape[1], -1, x.shape[2]),
        lambda x: torch.cat([x, x], 1)[:, 1::2],
        lambda x: x.chunk(2, x.shape.index(max(x.shape)))[1],
        lambda x: x[-1:].expand(x.shape),
        lambda x: x.unsqueeze(0)[0].contiguous(),
    ]
    chains = [choose.choices(moves, k=4) for _ in range(8)]
    fast = placed(lambda x: [rearranged(x @ weights[:48, :48], each) for each in chains], torch.randn(16, 24, 48))
    assert len(fast.report.placements) >= 8


@pytest.fixture(scope="module", params=[(Block, tokens), (Mobile, image)], ids=["block", "mobile"])
def shipped(request):
    model, x = request.param[0]().half().eval().requires_grad_(False), request.param[1](dtype=torch.half)
    with placing():
        return model, x, compile_unchecked(model, x)


def test_placed_modules_are_saved_scripted_exported_and_pickled(shipped, tmp_path):
    model, x, fast = shipped
    trtcore.save(fast, tmp_path / "placed.trtcore")
    loaded = trtcore.load(tmp_path / "placed.trtcore")
    assert loaded.report.placements == fast.report.placements
    assert "Faster outside TensorRT" in loaded.report._repr_html_() and "ms in TensorRT" in str(loaded.report)
    scripted = torch.jit.load(io.BytesIO(torch.jit.script(fast).save_to_buffer()))
    exported = torch.export.export(fast, (on_device(x),)).module()
    for each in loaded, scripted, exported, pickle.loads(pickle.dumps(fast)):
        assert_close(each(on_device(x)), model(x))
    assert_close(trtcore.load(tmp_path / "placed.trtcore", device="cpu", executor="reference")(x), model(x))


def test_save_engine_writes_the_engine_with_nothing_placed(shipped, tmp_path):
    model, x, fast = shipped
    trtcore.save_engine(fast, tmp_path / "placed.engine")
    trtcore.save_engine(compile_unchecked(model, x, fallback=False), tmp_path / "whole.engine")
    sizes = [(tmp_path / f"{name}.engine").stat().st_size for name in ("placed", "whole")]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.01)
    with pytest.raises(trtcore.UnsupportedError, match="fallback=False"):
        trtcore.save_engine(pickle.loads(pickle.dumps(fast)), tmp_path / "loaded.engine")


def test_torchscript_gets_one_engine_where_placement_saves_little():
    model, x = Block().eval().requires_grad_(False), tokens()
    for saved, is_placed in (1, True), (0.001, False):
        with placing("attention", saved=saved):
            scripted = torch.jit.script(compile_unchecked(model, x))
        assert ("scaled_dot_product_attention" in str(scripted.inlined_graph)) == is_placed
        assert_close(scripted(on_device(x)), model(x))


def test_new_weights_keep_the_placement(shipped):
    model, x, fast = copy.deepcopy(shipped)
    for each in model.parameters():
        each.mul_(0.5)
    assert_close(fast.update_weights(model.state_dict())(on_device(x)), model(x))
    assert fast.report.placements == shipped[2].report.placements
