"""Chooses the calls that verification makes: the example, and varied inputs that show faults which it could hide."""

import contextlib
from collections.abc import Callable, Sequence, Set

import torch

from trtcore._base.accuracy import can_show_fault
from trtcore._base.errors import AccuracyError, InputError

# Compares one call with the model, and returns the model's results. The flag says whether the inputs are varied ones.
Compare = Callable[[Sequence[torch.Tensor], bool], Sequence[torch.Tensor]]
_Vary = Callable[[torch.Tensor, torch.Generator], torch.Tensor]
# An unusual seed. If the example came from the same one, multiplying it by the random numbers would square them.
_SEED = 0x7E57_5EED
# How far integer inputs may move from the example's values. Each time the model refuses them, they move less.
_SAME, _NEAR, _ANY = range(3)


def check_varied(
    compare: Compare, example: Sequence[torch.Tensor], fixed: Set[int], *, thorough: bool, calibrated: bool
) -> None:
    """Compares on the example, and then on varied inputs until a fault could have shown in every result.

    The inputs at the `fixed` positions are not varied. A `thorough` check makes a second call whatever the first
    showed. A `calibrated` engine is meant for inputs of the example's magnitudes, so variations that keep those come
    first.
    """
    hidden = _blind(_compared(compare, example, False))
    floats = [each for each in example if each.is_floating_point() and each.numel() > 1]
    wants_more = thorough or any(map(_is_constant, floats)) or all(map(_is_constant, example))
    untried = [_alike, _fractions] if calibrated else [_signed, _alike, _fractions, _large]
    generator, calls = torch.Generator().manual_seed(_SEED), 1
    # A tensor of ones beside other inputs is assumed to be a mask.
    counts = {at for at, each in enumerate(example) if _could_count(each) and (len(example) == 1 or not each.any())}
    reach = _ANY if counts - fixed else _NEAR
    while untried and (wants_more or hidden):
        tensors = [
            tensor
            if at in fixed
            else _varied(tensor, untried[0], reach if at in counts else min(reach, _NEAR), generator)
            for at, tensor in enumerate(example)
        ]
        if all(new is old for new, old in zip(tensors, example, strict=True)):
            break
        try:
            results = _compared(compare, tensors, True)
        except InputError:
            # A model refuses an index or a divisor more often than a float, so the integers give way first.
            if reach > _SAME and not all(each.is_floating_point() for each in example):
                reach -= 1
            else:
                del untried[0]
            continue
        blind = _blind(results)
        # If the first variation is outside the model's domain, it has shown little, so another follows.
        wants_more, hidden = calls == 1 and not blind <= hidden, hidden & blind
        calls += 1
        del untried[0]
    if thorough and calls == 1:
        with contextlib.suppress(InputError):
            _compared(compare, example, True)


def _compared(compare: Compare, tensors: Sequence[torch.Tensor], varied: bool) -> Sequence[torch.Tensor]:
    try:
        return compare(tensors, varied)
    except AccuracyError as error:
        error.inputs = tensors
        if varied:
            error.args = (f"in a later call, on values varied from the example's, and {error}",)
        raise


def _blind(results: Sequence[torch.Tensor]) -> set[int]:
    """Returns the positions of the results in which no fault could show.

    If there are float results, only those count, since the labels beside scores may well all be equal.
    """
    floats = [at for at, each in enumerate(results) if each.is_floating_point()]
    return {at for at in floats or range(len(results)) if not can_show_fault(results[at])}


def _is_constant(tensor: torch.Tensor) -> bool:
    return tensor.numel() < 2 or not can_show_fault(tensor)


def _could_count(tensor: torch.Tensor) -> bool:
    """Says whether an integer tensor is all 0 or all 1, which shows little of the values that the model takes."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        return False
    return any(bool((tensor == value).all()) for value in (0, 1))


def _varied(tensor: torch.Tensor, vary: _Vary, reach: int, generator: torch.Generator) -> torch.Tensor:
    if tensor.numel() == 0:
        return tensor
    if tensor.is_complex():
        return torch.view_as_complex(_varied(torch.view_as_real(tensor.resolve_conj()), vary, _SAME, generator))
    if not tensor.is_floating_point():
        return _integers(tensor, reach, generator)
    wide, limit = tensor.cpu().to(torch.float64 if tensor.element_size() == 8 else torch.float32), _half_range(tensor)
    # Infinities and the largest numbers are taken to be a mask's, and are kept.
    extreme = wide.abs() >= limit
    masked = extreme & ~extreme.all()
    varied = vary(wide.masked_fill(extreme | wide.isnan(), 0), generator).clamp_(-limit, limit)
    return torch.where(masked, wide, varied).to(tensor.dtype)


def _half_range(tensor: torch.Tensor) -> float:
    return torch.finfo(tensor.dtype).max / 2


def _normal(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.empty_like(like).normal_(generator=generator)


def _uniform(like: torch.Tensor, low: float, high: float, generator: torch.Generator) -> torch.Tensor:
    return torch.empty_like(like).uniform_(low, high, generator=generator)


def _signed(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Returns random values of either sign, each on the scale of the element that it replaces.

    Each feature may have a scale of its own. Zeros take the typical scale of the other elements.
    """
    typical = float(values[values != 0].abs().median()) if values.any() else 1
    return values.masked_fill(values == 0, typical) * _normal(values, generator)


def _alike(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Returns random values, each with the sign of the element that it replaces and no larger than it."""
    return values * _uniform(values, 0.5, 1, generator) if values.any() else _normal(values, generator)


def _fractions(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Returns random values between 0 and 1, which logarithms, roots and most inverse functions accept."""
    return _uniform(values, 0.05, 0.95, generator)


def _large(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return _uniform(values, 1, 30, generator)


def _integers(tensor: torch.Tensor, reach: int, generator: torch.Generator) -> torch.Tensor:
    """Returns a variation of an integer tensor, as far from its values as `reach` allows.

    `_NEAR` uses only values that the tensor has, or an adjacent one, so that ids stay ids and masks stay masks.
    """
    if reach == _SAME:
        return tensor
    values = tensor.cpu().long()
    low, high = (int(each) for each in values.aminmax())
    if reach == _ANY:
        others = torch.empty_like(values).random_(2, 256 if tensor.dtype == torch.uint8 else 8, generator=generator)
        return (others if tensor.numel() == 1 else _padded(values, others, generator)).to(tensor.dtype)
    # Padding along a batch's axis would hide a whole row, and PyTorch's own kernels disagree on what that gives.
    if low == high and tensor.numel() > (len(tensor) if tensor.dim() > 1 else 1):
        return _padded(values, values - 1 if low > 0 else values + 1, generator).to(tensor.dtype)
    # A mask that has a pattern is a good test already, and another pattern might hide a whole row.
    if high - low < 2:
        return tensor
    picks = torch.randint(tensor.numel(), tensor.shape, generator=generator, device="cpu")
    return values.reshape(-1)[picks].to(tensor.dtype)


def _padded(values: torch.Tensor, padding: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Returns the values with a random length of each row's end replaced by `padding`, as in a padded batch."""
    rows = values.reshape(-1, [size for size in values.shape if size > 1][-1])
    lengths = torch.randint(1, rows.shape[1], (len(rows), 1), generator=generator, device="cpu")
    return values.where((torch.arange(rows.shape[1], device="cpu") < lengths).view(values.shape), padding)
