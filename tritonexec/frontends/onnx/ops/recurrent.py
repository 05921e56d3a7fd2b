"""Recurrent layers, unrolled. The input's share of the gates is one product for all steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tritonexec.builder import Value
from tritonexec.frontends.onnx.lowering import choice, lowers
from tritonexec.frontends.onnx.open_sizes import same_shape
from tritonexec.frontends.onnx.ops.control import steps_of
from tritonexec.ir.primitives.checks import require

Activation = Callable[[Value], Value]
State = tuple[Value, ...]

_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS: dict[str, Any] = {
    "relu": lambda x: x.relu(),
    "tanh": lambda x: x.tanh(),
    "sigmoid": lambda x: x.sigmoid(),
    "softsign": lambda x: x.softsign(),
    "softplus": lambda x: x.softplus(),
    "elu": lambda x, alpha=1.0: x.elu(alpha),
    "leakyrelu": lambda x, alpha=0.01: x.leaky_relu(alpha),
    "thresholdedrelu": lambda x, alpha=1.0: x.where(x >= alpha, 0),
    "affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: (x * beta).tanh() * alpha,
    "hardsigmoid": lambda x, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
}


@dataclass(frozen=True)
class _Direction:
    """What a cell needs, beside the input's share of its gates and its state."""

    index: int
    weight: Value
    bias: Value
    activations: Sequence[Activation]

    def recur(self, hidden: Value, gates: slice = slice(None)) -> Value:
        return hidden.linear(self.weight[gates], self.bias[gates])


Cell = Callable[[_Direction, Value, State], State]


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[Activation]:
    """Each takes the next alpha and the next beta, if it has use for them."""
    unused = [list(alphas), list(betas)]

    def bound(name: str) -> Activation:
        function = _ACTIVATIONS[choice("an activation", name.lower(), _ACTIVATIONS)]
        defaults = function.__defaults__ or ()
        parameters = [given.pop(0) if given else default for given, default in zip(unused, defaults)]
        return lambda x: function(x if clip is None else x.clamp(-clip, clip), *parameters)

    return [bound(name) for name in names]


def _unroll(
    cell: Cell,
    gates: int,
    usual_activations: Sequence[str],
    operands: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    x, input_weights, weights, biases, lengths = operands
    g, backwards = x.builder, _DIRECTIONS[choice("direction", direction, _DIRECTIONS)]
    x = x.transpose(0, 1) if layout else x
    steps, batch, width, count = steps_of(x.shape[0]), x.shape[1], weights.shape[-1], len(backwards)
    require(steps, "its sequence is empty")
    same_shape(input_weights.shape, (count, gates * width, x.shape[2]))
    same_shape(weights.shape, (count, gates * width, hidden_size or width))
    biases = g.zeros(count, 2 * gates * width, dtype=x.dtype) if biases is None else biases
    same_shape(biases.shape, (count, 2 * gates * width))
    zeros = g.zeros(count, batch, width, dtype=x.dtype)
    starts = [zeros if each is None else each.transpose(0, 1) if layout else each for each in initial]
    for each in starts:
        same_shape(each.shape, zeros.shape)
    if lengths is not None:
        same_shape(lengths.shape, (batch,))
    functions = _activations(
        activations or [*usual_activations] * count, activation_alpha, activation_beta, clip
    )

    results = []
    for index, is_backward in enumerate(backwards):
        input_bias, bias = biases[index].chunk(2)
        way = _Direction(index, weights[index], bias, functions[index * len(usual_activations) :])
        shares, state = x.linear(input_weights[index], input_bias), tuple(each[index] for each in starts)
        rows = {}
        for step in reversed(range(steps)) if is_backward else range(steps):
            new = cell(way, shares[step], state)
            if lengths is None:
                state, rows[step] = new, new[0]
            else:
                active = lengths.unsqueeze(1) > step
                state, rows[step] = (
                    tuple(map(g.where, [active] * len(new), new, state)),
                    new[0].where(active, 0),
                )
        results.append((g.stack([rows[step] for step in range(steps)]), *state))
    sequence, *finals = (g.stack(list(each)) for each in zip(*results))
    if layout:
        return sequence.permute(2, 1, 0, 3), *(each.transpose(0, 1) for each in finals)
    return sequence.transpose(0, 1), *finals


@lowers("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **common: Any,
) -> tuple[Value, ...]:
    def cell(way: _Direction, share: Value, state: State) -> State:
        return (way.activations[0](share + way.recur(state[0])),)

    return _unroll(cell, 1, ["Tanh"], (x, w, r, b, lengths), [h], **common)


@lowers("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **common: Any,
) -> tuple[Value, ...]:
    gates, candidate = slice(2 * r.shape[-1]), slice(2 * r.shape[-1], None)

    def cell(way: _Direction, share: Value, state: State) -> State:
        (hidden,), (f, g, *_) = state, way.activations
        update, reset = f(share[:, gates] + way.recur(hidden, gates)).chunk(2, 1)
        recalled = (
            reset * way.recur(hidden, candidate)
            if linear_before_reset
            else way.recur(reset * hidden, candidate)
        )
        return ((1 - update) * g(share[:, candidate] + recalled) + update * hidden,)

    return _unroll(cell, 3, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [h], **common)


@lowers("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **common: Any,
) -> tuple[Value, ...]:
    if peepholes is not None:
        same_shape(peepholes.shape, (r.shape[0], 3 * r.shape[-1]))

    def cell(way: _Direction, share: Value, state: State) -> State:
        (hidden, memory), (f, g, squash, *_) = state, way.activations
        *gates, candidate = (share + way.recur(hidden)).chunk(4, 1)

        def gate(position: int, memory: Value) -> Value:
            if peepholes is None:
                return f(gates[position])
            return f(gates[position] + peepholes[way.index].chunk(3)[position] * memory)

        admitted = gate(0, memory)
        memory = (1 - admitted if input_forget else gate(2, memory)) * memory + admitted * g(candidate)
        return gate(1, memory) * squash(memory), memory

    return _unroll(cell, 4, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, lengths), [h, c], **common)
