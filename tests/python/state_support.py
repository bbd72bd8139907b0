"""A model whose step is given as a function, and a comparison of its compiled module over several calls."""

import torch
from torch import nn, randn, zeros

import trtcore
from support import assert_close, on_device


class Net(nn.Module):
    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step, self.layer = step, nn.Linear(3, 3)
        for name, value in dict(buffers).items():
            self.register_buffer(name, value)
        vars(self).update(attributes)
        self.eval()

    def forward(self, x):
        return self.step(self, self.layer(x))


def follows(make, inputs=None, sizes=(2, 2, 2, 2), **options):
    """Compiles one model, and calls it beside a twin. The model must end as it began."""
    model, twin, untouched = (torch.manual_seed(1) and make() for _ in range(3))
    fast = trtcore.compile(model, zeros(2, 3) if inputs is None else inputs, cache=False, **options)
    calls = [randn(size, 3) for size in sizes]
    with torch.no_grad():
        for x in calls:
            assert_close(fast(on_device(x)), twin(x))
        assert_close(model(calls[0]), untouched(calls[0]))
    return fast
