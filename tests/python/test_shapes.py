"""Every size in the stated range works, and every other is refused."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import trtcore
from support import DEVICE, agree_over, assert_close, compile_unchecked, on_device, ranged

ROWS = ranged((1, 4), (3, 4), (9, 4))
EVERY_ROW_COUNT = [(randn(rows, 4),) for rows in range(1, 10)]

PROGRAMS = {
    "sizes as numbers": lambda x: (
        x * x.shape[0],
        x + torch.arange(x.shape[0], device=x.device)[:, None],
        x.shape[0] // 2,
    ),
    "reshapes": lambda x: (x.view(-1, 2).t().flatten(), x.expand(2, -1, -1).sum(0), x.repeat(2, 1), x.flip(0)),
    "slices": lambda x: (x[1:], x[:-1], x[::2], x[-3:], x[:5], x[-1], x[x.shape[0] // 2 :], x[7:] * 2),
    "squeeze": lambda x: (x.squeeze(), x.squeeze(0).softmax(0)),
    "a branch on size 1": lambda x: x + 1 if x.shape[0] == 1 else x - 1,
    "a branch on parity": lambda x: x.view(-1, 8) if x.shape[0] % 2 == 0 else x.t(),
    "a branch on a threshold": lambda x: x.sum(0) if len(x) > 5 else x.mean(0),
    "a branch on a float": lambda x: x * 2 if x.shape[0] ** 0.5 > 2.5 else x,
    "a loop over the rows": lambda x: sum(row * index for index, row in enumerate(x)),
    "padding to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4)).view(-1, 16),
    "chunks": lambda x: torch.cat([each * index for index, each in enumerate(x.split(4))]),
    "statistics": lambda x: (x.var(0, correction=0), x.argmax(0), x.cumsum(0), F.layer_norm(x.t(), x.shape[:1])),
    "broadcast of a cut": lambda x: x[:2] + torch.ones(2, 4, device=x.device),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_size_in_range_works(name):
    agree_over(PROGRAMS[name], [ROWS], EVERY_ROW_COUNT, verify=True)


def test_a_float_computed_from_a_size_is_applied_in_pytorch():
    fast = agree_over(lambda x: x.exp() * x.shape[0] ** -0.5, [ROWS], EVERY_ROW_COUNT, whole=False)
    assert ["floating point" in each.reason for each in fast.report.fallbacks] == [True]


def test_sizes_cross_engine_boundaries():
    def model(x):
        total = torch.fft.fft(x.sum(0)).real
        return total[None].expand(x.shape[0] * 2, 4) + 1, torch.fft.fft(x[::2] * 2).imag.view(-1)

    assert len(agree_over(model, [ROWS], EVERY_ROW_COUNT, whole=False).report.engines) >= 2


@pytest.mark.parametrize("split", [(), "aten.exp"])
@pytest.mark.parametrize("rows", [0, 10])
def test_a_size_out_of_range_is_refused(split, rows):
    fast = compile_unchecked(lambda x: x.exp().squeeze(), ROWS, run_in_torch=split)
    with pytest.raises(trtcore.InputError, match=rf"'x' must have shape \[1\.\.9, 4\], but has shape \[{rows}, 4\]"):
        fast(randn(rows, 4, device=DEVICE))


def test_a_range_may_start_at_zero():
    agree_over(lambda x: (x * 2, x.sum(0)), [ranged((0, 4), (2, 4), (3, 4))], [(randn(rows, 4),) for rows in range(4)])


def test_a_guard_that_cannot_be_met_is_an_input_error():
    with pytest.warns(UserWarning, match="does not work for every size"):
        fast = agree_over(lambda x: x.view(-1, 12), [ROWS], EVERY_ROW_COUNT[2::3], verify=True)
    with pytest.raises(trtcore.InputError, match=r"\[4, 4\]"):
        fast(randn(4, 4, device=DEVICE))


@pytest.mark.parametrize(
    ("names", "model"), [(("rows", None), lambda a, b: (a * 2, b * 3)), (None, lambda a, b: torch.cat([a, b], 1))]
)
def test_axes_that_are_named_alike_or_tied_by_the_model_must_agree(names, model):
    spec = ranged((1, 4), (3, 4), (9, 4), names=names)
    fast = agree_over(model, [spec, spec], [(randn(rows, 4), randn(rows, 4)) for rows in (1, 9)])
    assert len(fast.report.engines) == 1
    with pytest.raises(trtcore.InputError, match="axis 0 of input 'b' must have size 2 to go with axis 0 of input 'a'"):
        fast(*on_device([randn(2, 4), randn(3, 4)]))


def test_an_index_that_counts_past_the_end_is_refused():
    def model(rows, table):
        return rows + table[torch.arange(rows.shape[0], device=rows.device)]

    with pytest.warns(UserWarning, match="indexes past the end"):
        fast = agree_over(model, [ROWS, ranged((2, 4), (5, 4), (9, 4))], [(randn(2, 4), randn(7, 4))])
    with pytest.raises(trtcore.InputError):
        fast(*on_device([randn(5, 4), randn(4, 4)]))


def test_independent_axes_stay_independent():
    agree_over(lambda a, b: a @ b.t(), [ROWS, ROWS], [(randn(2, 4), randn(7, 4)), (randn(9, 4), randn(1, 4))])


def test_several_profiles():
    spec = ranged((1, 4), [(1, 4), (4, 4), (9, 4)], (9, 4))
    agree_over(nn.Linear(4, 2), [spec], EVERY_ROW_COUNT + EVERY_ROW_COUNT[::-1]).warmup()


def test_integer_examples_are_stretched_to_each_size():
    spec = ranged((1,), (3,), (20,), example=torch.tensor([4, 0]))
    agree_over(nn.Embedding(5, 2), [spec], [(torch.randint(5, (20,)),)], verify=True)


class SkipNet(nn.Module):
    def __init__(self, levels):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 2, 3, 2, 1), nn.ConvTranspose2d(2, 2, 2, 2)
        self.inner = SkipNet(levels - 1) if levels > 1 else nn.Identity()

    def forward(self, x):
        y = self.up(self.inner(self.down(x)))
        if y.shape != x.shape:
            y = F.interpolate(y, x.shape[2:], mode="bilinear")
        return x + y


def test_a_unet_takes_odd_sizes():
    calls = [
        (randn(1, 2, height, width),) for height, width in [(16, 16), (9, 8), (10, 13), (15, 15), (14, 12), (20, 18)]
    ]
    agree_over(SkipNet(2), [ranged((1, 2, 8, 8), (1, 2, 16, 16), (1, 2, 20, 20))], calls)


def test_sizes_beyond_the_first_captures_are_captured_when_called_from_the_model_as_it_was():
    layer = nn.Linear(4, 4).to(DEVICE)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            return torch.stack([self.layer(row) for row in x])

    fast, x = compile_unchecked(Model(), ranged((1, 4), (2, 4), (40, 4))), randn(30, 4, device=DEVICE)
    engines, expected = len(fast.report.engines), layer(x)
    nn.init.zeros_(layer.weight)
    assert_close([fast(x), fast(x)], [expected, expected])
    assert len(fast.report.engines) == engines + 1


def test_captures_share_their_state():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            return x + (self.total.add_(x[0]) if x.shape[0] == 1 else self.total)

    agree_over(Model(), [ROWS], EVERY_ROW_COUNT[:3] * 2, verify=True)


class Joined(nn.Module):
    def forward(self, a, b, flag=False):
        return (a.sum(0) + b) * (2 if flag else 3)


def exported(**bounds):
    rows = torch.export.Dim("rows", **bounds)
    shapes = {"a": {0: 2 * rows}, "b": {0: rows}, "flag": None}
    return torch.export.export(Joined(), (randn(8, 4), randn(4, 4)), {"flag": True}, dynamic_shapes=shapes)


@pytest.mark.filterwarnings("error:trtcore. the model does not work")
def test_an_exported_program_brings_its_own_inputs_and_ranges(tmp_path):
    torch.export.save(exported(min=1, max=6), tmp_path / "model é.pt2")
    fast = trtcore.compile(tmp_path / "model é.pt2")
    for rows in range(1, 7):
        a, b = randn(2 * rows, 4), randn(rows, 4)
        assert_close(fast(*on_device([a, b]), flag=True), Joined()(a, b, True))
    for shapes in [((14, 4), (7, 4)), ((6, 4), (2, 4))]:
        with pytest.raises(trtcore.InputError):
            fast(*on_device([randn(shape) for shape in shapes]), flag=True)


def test_an_unbounded_size_asks_for_a_bound():
    with pytest.raises(trtcore.InputError, match="no upper bound"):
        trtcore.compile(exported())


@pytest.mark.parametrize(
    ("model", "engines"),
    [
        (lambda x: (x.t().contiguous() if x.shape[0] > 1 else x.t()) * 2, 1),
        (lambda x: x * (2 if x.shape[0] > 1 else x.shape[0] + 1), 1),
        (lambda x: x * (2 if x.shape[0] > 1 else 3), 2),
        (lambda x: x * torch.tensor(2.0 if x.shape[0] > 1 else 3.0), 2),
        (lambda x: (x * 2, x.shape[0] > 1 and 5), 2),
        (lambda x: x.flip(1) if x.shape[0] > 1 else x.clone(), 2),
    ],
)
def test_captures_share_an_engine_only_if_they_compute_the_same(model, engines):
    assert len(agree_over(model, [ROWS], EVERY_ROW_COUNT).report.engines) == engines


def summed_rows(x):
    if len(x) == 11:
        raise ValueError("eleven rows")
    return sum(row * index for index, row in enumerate(x))


def test_saving_first_captures_the_sizes_that_were_waiting(tmp_path):
    fast = compile_unchecked(summed_rows, ranged((1, 4), (2, 4), (13, 4)))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "trtcore: this module captures")
        trtcore.save(fast, tmp_path / "rows.trtcore")
    loaded = trtcore.load(tmp_path / "rows.trtcore")
    for x in (randn(rows, 4) for rows in (1, 9, 10, 12, 13)):
        assert_close(loaded(x.to(DEVICE)), summed_rows(x))
    with pytest.raises(trtcore.InputError):
        loaded(randn(11, 4, device=DEVICE))


def test_saving_does_not_start_on_more_sizes_than_it_could_finish(tmp_path):
    fast = compile_unchecked(summed_rows, ranged((1, 4), (2, 4), (500, 4)))
    engines = len(fast.report.engines)
    with pytest.warns(UserWarning, match="which the saved one cannot"):
        trtcore.save(fast, tmp_path / "rows.trtcore")
    assert len(fast.report.engines) == engines


@pytest.mark.parametrize(
    ("condition", "engines"),
    [
        (lambda h, w: h / (h // 2) > w / (w // 2), 2),
        (lambda h, w: h / w * (h * w * 64) > 2**40, 1),
    ],
)
def test_a_comparison_of_floats_of_two_sizes_needs_a_capture_for_each_outcome(condition, engines):
    calls = [(randn(h, w),) for h in (2, 3, 7, 8, 901) for w in (2, 3, 7, 9, 900)]
    spec = ranged((2, 2), (7, 8), (901, 900))
    fast = agree_over(lambda x: x + 1 if condition(*x.shape) else x * 2, [spec], calls)
    assert len(fast.report.engines) == engines
