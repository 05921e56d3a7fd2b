"""Recurrent layers. A cell is one step of one layer in one direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller

import torch

from tritonexec.builder.control import loop
from tritonexec.builder.core import Value
from tritonexec.ir.primitives.checks import require, static
from tritonexec.ir.symbolic.algebra import ceil_div

MAX_UNROLLED = 2048
STEPS_PER_TRIP = 16  # Of a longer or a dynamic sequence.

Activation = Callable[[Value], Value]
State = tuple[Value, ...]  # The hidden state, then an LSTM's cell state.

_SIGMOID: Activation = methodcaller("sigmoid")
_TANH: Activation = methodcaller("tanh")


@dataclass(frozen=True, eq=False)
class Cell:
    """The weights have the rows of each gate one after another."""

    input_weight: Value
    hidden_weight: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None

    def __call__(self, x: Value, state: Sequence[Value]) -> State:
        return self.step(self.project_input(x), tuple(state))

    def step(self, from_input: Value, state: State) -> State:
        """The next state, given `project_input` of this step's input."""
        raise NotImplementedError

    def project_input(self, x: Value) -> Value:
        return _linear(x, self.input_weight, self.input_bias)

    def project_hidden(self, hidden: Value, rows: slice = slice(None)) -> Value:
        bias = None if self.hidden_bias is None else self.hidden_bias[rows]
        return _linear(hidden, self.hidden_weight[rows], bias)


def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    """Under autocast, a state may be wider than the weights."""
    return x.to(weight.dtype).linear(weight, bias)


@dataclass(frozen=True, eq=False)
class RNNCell(Cell):
    activation: Activation = _TANH

    def step(self, from_input: Value, state: State) -> State:
        return (self.activation(from_input + self.project_hidden(state[0])),)


@dataclass(frozen=True, eq=False)
class GRUCell(Cell):
    """The defaults are torch's. The candidate's rows follow those of the two gates."""

    gate_activation: Activation = _SIGMOID
    candidate_activation: Activation = _TANH
    order: tuple[str, ...] = ("reset", "update")
    linear_before_reset: bool = True

    def step(self, from_input: Value, state: State) -> State:
        (hidden,), width = state, self.hidden_weight.shape[1]
        gate_rows, candidate_rows = slice(2 * width), slice(2 * width, None)
        if self.linear_before_reset:
            from_hidden = self.project_hidden(hidden)
        else:
            from_hidden = self.project_hidden(hidden, gate_rows)
        both = self.gate_activation(from_input[..., gate_rows] + from_hidden[..., gate_rows])
        gates = dict(zip(self.order, both.chunk(2, -1)))
        if self.linear_before_reset:
            after_reset = gates["reset"] * from_hidden[..., candidate_rows]
        else:
            after_reset = self.project_hidden(gates["reset"] * hidden, candidate_rows)
        candidate = self.candidate_activation(from_input[..., candidate_rows] + after_reset)
        return ((1 - gates["update"]) * candidate + gates["update"] * hidden,)


@dataclass(frozen=True, eq=False)
class LSTMCell(Cell):
    """The defaults are torch's."""

    gate_activation: Activation = _SIGMOID
    cell_activation: Activation = _TANH
    output_activation: Activation = _TANH
    order: tuple[str, ...] = ("input", "forget", "cell", "output")
    projection: Value | None = None  # A weight that narrows the hidden state.
    peepholes: Value | None = None  # Weights of the cell state in the gates but the cell gate, in `order`.
    couples_gates: bool = False  # Whether the forget gate is 1 less the input gate.

    def step(self, from_input: Value, state: State) -> State:
        hidden, cell = state
        logits = dict(zip(self.order, (from_input + self.project_hidden(hidden)).chunk(4, -1)))

        def gate(name: str, cell: Value) -> Value:
            if self.peepholes is None:
                return self.gate_activation(logits[name])
            position = [each for each in self.order if each != "cell"].index(name)
            return self.gate_activation(logits[name] + self.peepholes.chunk(3)[position] * cell)

        input_gate = gate("input", cell)
        forget_gate = 1 - input_gate if self.couples_gates else gate("forget", cell)
        cell_gate = self.cell_activation(logits["cell"])
        cell = forget_gate * cell + input_gate * cell_gate
        output_gate = gate("output", cell)
        hidden = output_gate * self.output_activation(cell)
        return hidden if self.projection is None else hidden.linear(self.projection), cell


def unroll(
    cell: Cell, x: Value, state: State, reverse: bool = False, lengths: Value | None = None
) -> tuple[Value, State]:
    """Every step's hidden state, and the last state, for `x` of shape [time, batch, features].

    Past its entry in `lengths`, a sequence keeps its state and gives zeros.
    """
    steps, g = x.shape[0], x.builder
    from_input = cell.project_input(x)  # One product serves all steps.
    if isinstance(steps, int) and steps <= MAX_UNROLLED:
        require(steps, "its sequence is empty")
        return _steps(cell, from_input, state, reverse, lengths)

    trips, ends = (
        ceil_div(steps, STEPS_PER_TRIP),
        g.full((1,), steps, torch.int64) if lengths is None else lengths,
    )
    # The host repeats a block of steps. Those past the end leave the state alone.
    blocks = from_input.movedim(0, -1).pad([0, trips * STEPS_PER_TRIP - steps]).movedim(-1, 0)
    blocks = blocks.reshape(trips, STEPS_PER_TRIP, *from_input.shape[1:])

    def trip(number: Value, state: list[Value]) -> tuple[None, State, list[Value]]:
        at = trips - 1 - number if reverse else number
        block = blocks.index_select(0, at.reshape(1)).squeeze(0)
        outputs, last = _steps(cell, block, tuple(state), reverse, ends - at * STEPS_PER_TRIP)
        return None, last, [outputs]

    last, (outputs,) = loop(g, trips, state, trip)
    return (outputs.flip(0) if reverse else outputs).flatten(0, 1).narrow(0, 0, steps), tuple(last)


def _steps(
    cell: Cell, from_input: Value, state: State, reverse: bool, lengths: Value | None
) -> tuple[Value, State]:
    times, outputs = range(*static(from_input.shape[:1])), {}
    for time in reversed(times) if reverse else times:
        new_state = cell.step(from_input[time], state)
        if lengths is None:
            outputs[time], state = new_state[0], new_state
        else:
            active = lengths.unsqueeze(1) > time
            outputs[time] = new_state[0].where(active, 0)
            state = tuple(new.where(active, old) for new, old in zip(new_state, state))
    return from_input.builder.stack([outputs[time] for time in times]), state


def unroll_layers(
    cells: Sequence[Cell], x: Value, state: Sequence[Value], bidirectional: bool, batch_first: bool
) -> tuple[Value, ...]:
    """What `torch.nn.LSTM` and its kin compute: the last layer's outputs, then each part of the last state.

    `cells`, and the first axis of each part of `state`, go by layer and then by direction.
    """
    g, directions = x.builder, 2 if bidirectional else 1
    x = x.transpose(0, 1) if batch_first else x
    last_states = []
    for first in range(0, len(cells), directions):
        passes = [
            unroll(cells[index], x, tuple(part[index] for part in state), reverse=index > first)
            for index in range(first, first + directions)
        ]
        x = g.cat([outputs for outputs, _ in passes], -1)
        last_states += [last for _, last in passes]
    return x.transpose(0, 1) if batch_first else x, *(g.stack(parts) for parts in zip(*last_states))
