"""RNN, GRU and LSTM, in terms of the builder's cells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tritonexec.builder import Value
from tritonexec.builder.recurrent import Activation, Cell, GRUCell, LSTMCell, RNNCell, unroll
from tritonexec.frontends.onnx.lowering import choice, lowers
from tritonexec.frontends.onnx.open_sizes import same_shape
from tritonexec.ir.primitives.checks import require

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


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], clip: float | None
) -> list[Activation]:
    """Each activation that has an alpha or a beta takes the next one from the lists."""
    unused = [list(alphas), list(betas)]

    def bound(name: str) -> Activation:
        function = _ACTIVATIONS[choice("an activation", name.lower(), _ACTIVATIONS)]
        defaults = function.__defaults__ or ()
        parameters = [given.pop(0) if given else default for given, default in zip(unused, defaults)]
        return lambda x: function(x if clip is None else x.clamp(-clip, clip), *parameters)

    return [bound(name) for name in names]


def _layer(
    make_cell: Callable[..., Cell],
    gates: int,
    default_activations: Sequence[str],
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
    """`make_cell` takes a direction's index, and then its weights, biases and activations."""
    x, input_weights, weights, biases, lengths = operands
    g, backwards = x.builder, _DIRECTIONS[choice("direction", direction, _DIRECTIONS)]
    x = x.transpose(0, 1) if layout else x
    batch, width, count = x.shape[1], weights.shape[-1], len(backwards)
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
        activations or [*default_activations] * count, activation_alpha, activation_beta, clip
    )

    results, per_cell = [], len(default_activations)
    require(
        len(functions) >= count * per_cell, f"it needs {count * per_cell} activations, got {len(functions)}"
    )
    for index, is_backward in enumerate(backwards):
        own_functions = functions[index * per_cell :][:per_cell]
        cell = make_cell(index, input_weights[index], weights[index], *biases[index].chunk(2), *own_functions)
        outputs, last = unroll(cell, x, tuple(each[index] for each in starts), is_backward, lengths)
        results.append((outputs, *last))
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
    return _layer(lambda _, *parts: RNNCell(*parts), 1, ["Tanh"], (x, w, r, b, lengths), [h], **common)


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
    def cell(_: int, *parts: Any) -> Cell:
        return replace(
            GRUCell(*parts), order=("update", "reset"), linear_before_reset=bool(linear_before_reset)
        )

    return _layer(cell, 3, ["Sigmoid", "Tanh"], (x, w, r, b, lengths), [h], **common)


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

    def cell(direction: int, *parts: Any) -> Cell:
        return replace(
            LSTMCell(*parts),
            order=("input", "output", "forget", "cell"),
            peepholes=None if peepholes is None else peepholes[direction],
            couples_gates=bool(input_forget),
        )

    return _layer(cell, 4, ["Sigmoid", "Tanh", "Tanh"], (x, w, r, b, lengths), [h, c], **common)
