"""Control flow that is resolved at compile time: a branch is chosen, and loops are unrolled."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch

from tritonexec.builder import Value
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx.folding import NeedsValues
from tritonexec.frontends.onnx.lowering import MAX_STEPS, OperatorCall, axis_of, lowers
from tritonexec.frontends.onnx.model import Body
from tritonexec.frontends.onnx.open_sizes import exact, same, same_shape
from tritonexec.ir.primitives.checks import require


def steps_of(count: Any) -> int:
    if exact(count) > MAX_STEPS:
        raise UnsupportedError(f"its steps are unrolled, and it has more than the limit of {MAX_STEPS}")
    return count


def _known_number(call: OperatorCall, value: Value, what: str) -> int:
    try:
        elements = call.elements(value)
    except NeedsValues as need:
        need.role = what
        raise
    require(len(elements) == 1, f"its {what} must be one number, got {value.node.type}")
    return exact(elements[0])


def _stacked(rows: Sequence[Value], axis: int = 0) -> Value:
    for each in rows:
        same_shape(each.shape, rows[0].shape)
    return rows[0].builder.stack(list(rows), axis)


def _empty_stack(row: Value, axis: int = 0) -> Value:
    return row.unsqueeze(axis).narrow(axis, 0, 0)


@lowers("If")
def branch(call: OperatorCall, condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple(call.run(then_branch if _known_number(call, condition, "condition") else else_branch))


@lowers("Loop")
def loop(
    call: OperatorCall, limit: Value | None = None, condition: Value | None = None, *state: Any, body: Body
) -> tuple[Any, ...]:
    g, carried = call.g, len(state)
    trips = None if limit is None else _known_number(call, limit, "trip count")
    condition = g.full((), True) if condition is None else condition
    rows = []
    for step in count():
        if (trips is not None and step >= trips) or not _known_number(call, condition, "condition"):
            break
        condition, *results = call.run(
            body, g.full((), steps_of(step + 1) - 1, torch.int64), condition, *state
        )
        state = tuple(results[:carried])
        rows.append(results[carried:])
    if rows or len(body.outputs) == 1 + carried:
        return *state, *map(_stacked, zip(*rows))
    # A loop of no steps still lowers its body once, to learn the types of the scan outputs.
    return *state, *map(
        _empty_stack, call.run(body, g.full((), 0, torch.int64), condition, *state)[1 + carried :]
    )


@lowers("Scan")
def scan(
    call: OperatorCall,
    *operands: Value,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    def unrolled(operands: Sequence[Value]) -> list[Value]:
        require(0 < num_scan_inputs <= len(operands), f"it cannot scan {num_scan_inputs} of its inputs")
        state, scanned = list(operands[:-num_scan_inputs]), list(operands[-num_scan_inputs:])
        for i, axis in enumerate(scan_input_axes):
            scanned[i] = scanned[i].movedim(axis_of(axis, scanned[i].ndim), 0)
        for i, backwards in enumerate(scan_input_directions or directions):
            scanned[i] = scanned[i].flip(0) if backwards else scanned[i]
        steps = steps_of(scanned[0].shape[0])
        for each in scanned:
            same(each.shape[0], steps, "the lengths of what it scans")
        rows = []
        for step in range(steps):
            results = call.run(body, *state, *(each[step] for each in scanned))
            state = results[: len(state)]
            rows.append(results[len(state) :])
        collected = list(map(_stacked, zip(*rows)))
        if not steps:
            blanks = [call.g.zeros(each.shape[1:], dtype=each.dtype) for each in scanned]
            collected = list(map(_empty_stack, call.run(body, *state, *blanks)[len(state) :]))
        for i, backwards in enumerate(scan_output_directions):
            collected[i] = collected[i].flip(0) if backwards else collected[i]
        for i, axis in enumerate(scan_output_axes):
            collected[i] = collected[i].movedim(0, axis)
        return state + collected

    if call.opset >= 9:
        return tuple(unrolled(operands))
    lengths, *batched = operands  # Opset 8 has a batch axis, and lengths for its members.
    if lengths is not None:
        raise UnsupportedError("a Scan with sequence lengths is not supported")
    members = [unrolled([each[i] for each in batched]) for i in range(steps_of(batched[0].shape[0]))]
    return tuple(map(_stacked, zip(*members)))
