"""Rules for LSTM, GRU and RNN. The forms that PyTorch has become loops in an engine, and the others are unrolled."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trtcore._frontends.onnx.operators.control import steps_to_unroll
from trtcore._frontends.onnx.operators.indexing import reversed_rows
from trtcore._frontends.onnx.operators.rules import RULES, padded, repaired, rule, widened
from trtcore._frontends.onnx.tracing.tracer import current

aten = torch.ops.aten
# For each operator: its default activations, and ONNX's number for each of PyTorch's gates.
_KINDS = {
    "LSTM": (["Sigmoid", "Tanh", "Tanh"], [0, 2, 3, 1]),
    "GRU": (["Sigmoid", "Tanh"], [1, 0, 2]),
    "RNN": (["Tanh"], [0]),
}
_WITH_ALPHA, _WITH_BETA = ("LeakyRelu", "ThresholdedRelu", "Elu", "HardSigmoid"), ("HardSigmoid",)
# A gate with this much added is exactly 0 or 1.
_SHUT = 1e4
States = list[Tensor]
Activation = Callable[[Tensor], Tensor]


@rule("LSTM", "GRU", "RNN")
def recur(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    node: Any,
) -> tuple[Tensor, ...]:
    kind, count, size = node.op_type, w.shape[0], r.shape[2]
    usual, given = _KINDS[kind][0], [h, c][: 1 + (kind == "LSTM")]
    names = list(activations or usual * count)[: len(usual) * count]
    x = x.transpose(0, layout)
    zeros = torch.full([count, x.shape[1], size], 0, dtype=x.dtype)
    states = [zeros if each is None else each.transpose(0, layout) for each in given]
    b = torch.full([count, 2 * w.shape[1]], 0, dtype=x.dtype) if b is None else b
    is_usual = names == usual * count or (kind == "RNN" and names == ["Relu"] * count)
    is_native = is_usual and peepholes is None and clip is None and not input_forget
    is_native = is_native and (kind != "GRU" or bool(linear_before_reset))
    name = f"rnn_{names[0].lower()}" if kind == "RNN" else kind.lower()
    weights = [[w[at], r[at], *b[at].chunk(2)] for at in range(count)]
    if is_native and lengths is None and direction != "reverse":
        y, *last = _native(name, x, states, weights, _KINDS[kind][1])
        y = y.reshape(*x.shape[:2], count, size).transpose(1, 2)
    else:
        functions = list(_activations(names, iter(activation_alpha), iter(activation_beta)))

        def run(at: int, rows: Tensor, first: States, live: Tensor | None) -> States:
            if is_native:
                return _native_until(name, rows, first, weights[at], _KINDS[kind][1], live)
            own, peep = functions[at * len(usual) :][: len(usual)], None if peepholes is None else peepholes[at]
            # The third is of an LSTM's memory, which ONNX Runtime does not clip.
            own[:2] = [each if clip is None else functools.partial(_clipped, each, clip) for each in own[:2]]
            cell = functools.partial(_CELLS[kind], *own, peep, input_forget or linear_before_reset)
            return _unrolled(cell, rows, first, weights[at], live)

        backwards = [direction == "reverse" or at == 1 for at in range(count)]
        runs = [
            _one_way(functools.partial(run, at), x, [each[at] for each in states], lengths, backwards[at])
            for at in range(count)
        ]
        y, *last = (torch.stack(each, int(at == 0)) for at, each in enumerate(zip(*runs, strict=True)))
    return y.permute(2, 0, 1, 3) if layout else y, *(each.transpose(0, layout) for each in last)


def _one_way(run: Callable[..., States], x: Tensor, first: States, lengths: Tensor | None, backwards: bool) -> States:
    """Returns the outputs and the last states of one direction, over the first `lengths` steps of each row."""
    if lengths is None:
        y, *last = run(x.flip(0) if backwards else x, first, None)
        return [y.flip(0) if backwards else y, *last]
    current().require((lengths >= 0) & (lengths <= x.shape[0]), "a length is beyond its sequence.")
    lengths = lengths.long().clamp(0, x.shape[0])
    live = (torch.arange(x.shape[0]).unsqueeze(1) < lengths).unsqueeze(2)
    y, _, *memory = run((reversed_rows(x, lengths, 0, 1) if backwards else x).masked_fill(~live, 0), first, live)
    y = y.masked_fill(~live, 0)
    hidden = y.gather(0, (lengths - 1).clamp(min=0).reshape(1, -1, 1).expand(1, *y.shape[1:])).squeeze(0)
    memory = [each.masked_fill(~live[0], 0) for each in memory]
    return [reversed_rows(y, lengths, 0, 1) if backwards else y, hidden, *memory]


def _native(name: str, x: Tensor, states: States, weights: Sequence[States], order: list[int]) -> States:
    def reordered(weight: Tensor) -> Tensor:
        gates = weight.chunk(len(order))
        return torch.cat([gates[at] for at in order])

    parameters = [reordered(each) for direction in weights for each in direction]
    settings = True, 1, 0.0, False, len(weights) == 2, False
    return list(getattr(aten, name).input(x, states if name == "lstm" else states[0], parameters, *settings))


def _native_until(
    name: str, x: Tensor, first: States, weights: States, order: list[int], live: Tensor | None
) -> States:
    if name == "lstm" and live is not None:
        # One more feature shuts the input gate and opens the forget gate after a row's end, so that its memory stays.
        gates = torch.tensor([-_SHUT, 0, _SHUT, 0], dtype=x.dtype).reshape(4, 1).expand(4, first[0].shape[1])
        weights = [padded(torch.cat([weights[0], gates.reshape(-1, 1)], 1), [0], [7]), *weights[1:]]
        x = padded(torch.cat([x, (~live).to(x.dtype)], 2), [0], [7])
    y, *last = _native(name, x, [each.unsqueeze(0) for each in first], [weights], order)
    return [y, *(each.squeeze(0) for each in last)]


def _activations(names: Sequence[str], alphas: Iterator[float], betas: Iterator[float]) -> Iterator[Activation]:
    for name in names:
        if ("", name) not in RULES:
            raise NotImplementedError(f"trtcore has no activation {name}")
        given = {"alpha": next(alphas, None) if name in _WITH_ALPHA else None}
        given |= {"beta": next(betas, None) if name in _WITH_BETA else None}
        yield functools.partial(RULES["", name], **{key: x for key, x in given.items() if x is not None})


def _clipped(activation: Activation, limit: float, x: Tensor) -> Tensor:
    return activation(x.clamp(-limit, limit))


def _unrolled(cell: Callable[..., States], x: Tensor, first: States, weights: States, live: Tensor | None) -> States:
    repaired("its steps are written out")
    w, r, input_bias, hidden_bias = map(widened, weights)
    length, most = x.shape[0], steps_to_unroll(x.shape[0])
    if live is not None or not isinstance(length, int):
        live = torch.full([length, 1, 1], True) if live is None else live
        live = padded(live, [0] * 3, [most - length, 0, 0], False)
    inputs = padded(F.linear(widened(x), w, input_bias), [0] * 3, [most - length, 0, 0])
    states, outputs = list(map(widened, first)), []
    for step in range(most):
        after = cell(inputs[step], r, hidden_bias, *states)
        states = after if live is None else [torch.where(live[step], *pair) for pair in zip(after, states, strict=True)]
        outputs.append(states[0])
    return [each.to(x.dtype) for each in (aten.slice(torch.stack(outputs), 0, 0, length), *states)]


def _lstm(
    f: Any, g: Any, h: Any, peep: Any, is_coupled: int, x: Tensor, r: Tensor, b: Tensor, *states: Tensor
) -> States:
    hidden, memory = states
    enter, leave, forget, new = (x + F.linear(hidden, r, b)).chunk(4, 1)
    peeps = [0, 0, 0] if peep is None else widened(peep).chunk(3)
    enter = f(enter + memory * peeps[0])
    memory = (1 - enter if is_coupled else f(forget + memory * peeps[2])) * memory + enter * g(new)
    return [f(leave + memory * peeps[1]) * h(memory), memory]


def _gru(f: Any, g: Any, _: Any, resets_last: int, x: Tensor, r: Tensor, b: Tensor, hidden: Tensor) -> States:
    given, own = x.chunk(3, 1), list(zip(r.chunk(3), b.chunk(3), strict=True))
    update, reset = (f(given[at] + F.linear(hidden, *own[at])) for at in range(2))
    new = g(given[2] + (reset * F.linear(hidden, *own[2]) if resets_last else F.linear(reset * hidden, *own[2])))
    return [new + update * (hidden - new)]


def _rnn(f: Any, _: Any, __: int, x: Tensor, r: Tensor, b: Tensor, hidden: Tensor) -> States:
    return [f(x + F.linear(hidden, r, b))]


_CELLS: dict[str, Callable[..., States]] = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}
