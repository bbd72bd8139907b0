"""The remainder and the floored quotient of floats, whatever their ratio."""

import numpy as np
import torch

from support import compile_unchecked, on_device


def spread(count):
    """Floats of either sign, from the smallest normal ones to the largest."""
    return (torch.rand(count) + 1) * 2.0 ** torch.randint(-100, 127, (count,)) * (torch.randint(2, (count,)) * 2 - 1)


def test_remainders_are_exact():
    powers = 2.0 ** torch.arange(-100.0, 127, 9)
    edges = torch.cat([powers, powers.nextafter(powers * 0), powers.nextafter(powers * 2)])
    a = torch.cat([spread(150), edges, torch.tensor([1.7e12, 3.4e38, 6.0])])[:, None]
    b = torch.cat([spread(150), edges, torch.tensor([0.7, 3.0, -0.1])])
    fast = compile_unchecked(lambda a, b: (a.fmod(b), a % b, a % 0.7), (a, b))
    # NumPy's are exact, and PyTorch's on the CPU only up to a quotient of 1e38.
    wanted = np.fmod(a.numpy(), b.numpy()), a.numpy() % b.numpy(), a.numpy() % np.float32(0.7)
    for got, want in zip(fast(*on_device((a, b))), wanted, strict=True):
        torch.testing.assert_close(got.cpu(), torch.from_numpy(want), rtol=0, atol=2.0**-126)


def test_floored_quotients():
    a, b = torch.randn(300, 1) * 10.0 ** torch.randint(0, 14, (300, 1)), torch.tensor([0.7, -0.1, 3.0, 1e-3])
    got = compile_unchecked(lambda a, b: a // b, (a, b))(*on_device((a, b)))
    torch.testing.assert_close(got.cpu(), a // b, rtol=2.0**-22, atol=0)
