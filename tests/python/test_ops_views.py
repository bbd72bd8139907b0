"""Views, and as_strided, whose meaning depends on a memory layout that engines do not keep."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn, tensor

import trtcore
from op_support import agree_on_each
from support import agree, assert_close, compile_unchecked, on_device, ranged

VIEWS = [
    lambda x: (x[1:], x[:, -2:], x[..., 1::2], x[:, :-1, -100:100], x[-1], x[:, 9:], x[None, :, 0]),
    lambda x: (x.flip(0, 2), x.roll((1, -2), (0, 2)), x.repeat(2, 1, 1, 2), x.repeat_interleave(2, 1)),
    lambda x: (x.permute(2, 0, 1).flatten(1), x[:1].expand(2, 3, -1, -1), x.mT.reshape(-1)),
    lambda x: (*x.split([1, x.shape[1] - 1], 1), torch.cat([x, x[:, :0], x[:, 1:]], 1), torch.stack([x, x], -1)),
    lambda x: (x.tril(), x.triu(1), x[0].diag_embed(-1)),
    lambda x: (x.diagonal(), x.diagonal(1, 2, 0), x.diagonal(-1, 1, 2), x.diagonal(20)),
    lambda x: x.diagonal_scatter(x.flip(1).diagonal(1, 1, 2), 1, 1, 2),
    lambda x: (x.unfold(2, 2, 1), x.unfold(1, 3, 2), x.unfold(0, 1, 3)),
]


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64, torch.bool], ids=str)
def test_views(dtype):
    agree_on_each(VIEWS, randint(-2, 3, (3, 4, 5)).to(dtype))


def test_views_with_dynamic_sizes():
    calls = [(randn(shape),) for shape in [(3, 5, 4), (3, 8, 7), (3, 6, 6)]]
    agree_on_each(VIEWS, ranged((3, 5, 4), (3, 6, 6), (3, 8, 7)), calls=calls)


def test_scalars_and_empty_tensors():
    cases = [
        lambda s, e: (s.view(1, 1), s.expand(2), s.repeat(3), s.flip(0), s.squeeze(), s.t(), s.unfold(0, 1, 1)),
        lambda s, e: (e.view(3, 0), e.t(), e.repeat(2, 2), e.flip(0), e.diagonal(), e + s, s.expand(0)),
        lambda s, e: torch.cat([e.new_empty(0), s.expand(2, 3), e]),
    ]
    agree_on_each(cases, tensor(2.0), randn(0, 3))


def test_patches():
    cases = [
        lambda x: F.unfold(x, (2, 3), dilation=(2, 1), padding=1, stride=(1, 2)),
        lambda x: F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1),
        lambda x: F.fold(F.unfold(x, 2, 2, 0, 2), x.shape[2:], 2, 2, 0, 2),
        lambda x: (F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2)),
    ]
    agree_on_each(cases, randn(2, 4, 5, 6))


def restrided_in_place(x):
    y = x.t() * 2
    y.as_strided_((2, 2), (5, 2), 1)
    y = y * 2
    y.diagonal().zero_()
    return y


def written_through_strides(x):
    y = x * 2
    y.as_strided((2, 2), (5, 2), 1).add_(100)
    return y


STRIDED = [
    lambda x: x.as_strided((3, 3), (1, 2)),
    lambda x: x.as_strided((2, 3), (3, 1), 4),
    lambda x: x.as_strided((), (), 7),
    lambda x: (x * 2).t().as_strided((4, 2), (2, 1)),
    lambda x: (x.t() + 1).as_strided((4, 2), (2, 1)),
    lambda x: (x + 1)[1:, 2].as_strided((2, 4), (0, 1)),
    lambda x: (x + 1)[2].as_strided((3,), (2,), 0),
    lambda x: (x + 1).split(1)[1].as_strided((2, 2), (3, 1)),
    lambda x: F.softplus(x.t()).tril().as_strided((5,), (2,)),
    lambda x: torch.as_strided_copy(x[1], (2, 2), (1, 3)),
    lambda x: torch.as_strided_scatter(x, x[:2, :2] * 3, (2, 2), (1, 4), 2),
    restrided_in_place,
    written_through_strides,
]


def test_as_strided_reads_the_storage_behind_a_view():
    agree_on_each(STRIDED, randn(4, 5))


@pytest.mark.parametrize("kept", [["aten.as_strided", "aten.as_strided_scatter"], ["aten.permute", "aten.select"]])
def test_as_strided_across_the_edge_of_an_engine(kept):
    agree(lambda x: [case(x) for case in STRIDED], randn(4, 5), whole=False, run_in_torch=kept)


def test_as_strided_with_dynamic_strides_and_offset():
    def windows(x):
        tail = x.cos()[1:]
        return tail.as_strided((tail.shape[0], tail.shape[1] - 1, 2), (*tail.stride(), 1))

    agree_on_each([windows], ranged((3, 3), (4, 5), (6, 7)), calls=[(randn(3, 3),), (randn(6, 7),), (randn(5, 4),)])


def test_as_strided_beyond_a_weight_is_refused():
    part = randn(10)[2:6]
    with pytest.raises(trtcore.UnsupportedError, match="outside its tensor"):
        compile_unchecked(lambda x: x + part.as_strided((3,), (3,)), (randn(3),))


@pytest.mark.filterwarnings("ignore:trtcore. (no part|a graph stays)")
def test_as_strided_of_a_permuted_input_reads_its_own_memory():
    x = on_device(randn(3, 4)).t()
    assert_close(compile_unchecked(lambda x: x.as_strided((3,), (2,)) * 1, (x,))(x), x.as_strided((3,), (2,)))


def test_slices_of_an_axis_that_may_be_shorter_than_their_bounds():
    cases = [lambda x: x[:, -1:] * 2, lambda x: x[:, :3] * 2, lambda x: x[:, 1:] - x[:, :-1]]
    agree_on_each(cases, ranged((2, 2), (2, 4), (2, 6)), calls=[(randn(2, length),) for length in range(2, 7)])
