"""Control flow. What folds is chosen or unrolled at compile time, and the host drives the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeVar

import torch

from tritonexec.builder import Value, control
from tritonexec.builder.measuring import assume, measure
from tritonexec.errors import Error, GraphError, UnsupportedError
from tritonexec.frontends.onnx.folding import NeedsValues
from tritonexec.frontends.onnx.lowering import MAX_STEPS, OperatorCall, axis_of, lowers
from tritonexec.frontends.onnx.model import Body
from tritonexec.frontends.onnx.open_sizes import Narrowing, NeedsSizes, exact, same, same_shape
from tritonexec.ir.blame import reason
from tritonexec.ir.primitives import Full
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic import guards
from tritonexec.ir.symbolic.algebra import maximum, substitute
from tritonexec.ir.symbolic.expr import Dim

R = TypeVar("R")

_MAX_CHEAP_OPERATORS = 64
_STEPS_FOR_A_STAGE = 64  # What a loop that the host drives counts as, since each is compiled by itself.


class _TooLong(UnsupportedError):
    pass


class _NestTooLong(Exception):
    """A loop and the loops inside it have together unrolled more steps than one loop may."""


# What is left of the steps that the outermost loop being unrolled shares with the loops inside it.
_steps_left: ContextVar[float | None] = ContextVar("steps_left", default=None)


@contextmanager
def _sharing_steps(steps: float) -> Iterator[None]:
    token = _steps_left.set(steps)
    try:
        yield
    finally:
        _steps_left.reset(token)


def _spend(steps: int) -> None:
    if (left := _steps_left.get()) is not None:
        if left < steps:
            raise _NestTooLong
        _steps_left.set(left - steps)


def steps_of(count: Any) -> int:
    if exact(count) > MAX_STEPS:
        raise _TooLong(f"its steps are unrolled, and it has more than the limit of {MAX_STEPS}")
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


def _tensors(values: Sequence[Any]) -> list[Value]:
    if not all(isinstance(each, Value) for each in values):
        raise UnsupportedError("it passes on a sequence or an optional")
    return list(values)


@lowers("If")
def branch(call: OperatorCall, condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    require(condition.numel() == 1, f"its condition must be one number, got {condition.node.type}")
    bodies = then_branch, else_branch
    try:
        taken = bool(_known_number(call, condition, ""))
    except (NeedsValues, NeedsSizes) as need:
        if not call.is_decidable(condition):
            try:
                return _computed_branch(call, condition, bodies)
            except UnsupportedError as error:  # Each side may still have a graph of its own.
                if isinstance(need, NeedsValues):
                    need.role, need.why = "condition", reason(error)
                raise need from None
        if sides := _cheap_sides(call, bodies):
            with _origin(call, "If"):
                return tuple(control.select(condition, *sides))
        taken = call.decide(condition)
    return tuple(call.run(bodies[not taken]))


def _cheap_sides(call: OperatorCall, bodies: Sequence[Body]) -> list[control.Body] | None:
    operators = [each for body in bodies for each in body.operators]
    if len(operators) > _MAX_CHEAP_OPERATORS or any(each.subgraphs for each in operators):
        return None
    try:
        sides = [control.side(call.g, lambda body=body: _tensors(call.run(body))) for body in bodies]  # type: ignore[misc]
    except (Error, Narrowing, NeedsSizes, NeedsValues):  # A side may hold only for the calls that take it.
        return None
    return sides if control.can_select(*sides) and all(map(control.is_cheap, sides)) else None


def _computed_branch(call: OperatorCall, condition: Value, bodies: Sequence[Body]) -> tuple[Value, ...]:
    then, otherwise = (_side(call, body) for body in bodies)
    if isinstance(then, str) and isinstance(otherwise, str):
        raise GraphError(then)
    with _origin(call, "If"):
        if isinstance(then, str) or isinstance(otherwise, str):
            return tuple(control.branch(condition, then, otherwise))
        selects = (
            control.can_select(then, otherwise) and control.is_cheap(then) and control.is_cheap(otherwise)
        )
        return tuple((control.select if selects else control.branch)(condition, then, otherwise))


def _side(call: OperatorCall, body: Body) -> control.Body | str:
    """What a side needs of a size that was measured before it holds in that side alone."""
    outer, assumed = set(call.g._scope.names), dict[Any, Dim]()

    def build() -> list[Value]:
        for symbol, size in assumed.items():
            assume(call.g, ("==", symbol.name, guards.of_dim(size)))
        return _tensors(call.run(body, assuming=assumed))

    while True:
        try:
            return control.side(call.g, build)
        except GraphError as error:
            return str(error)
        except Narrowing as narrowing:
            if narrowing.symbol.name not in outer or narrowing.symbol in assumed:
                raise
            change: dict[Any, Dim] = {narrowing.symbol: narrowing.replacement}
            assumed = {symbol: substitute(size, change) for symbol, size in assumed.items()} | change


def _origin(call: OperatorCall, op: str) -> AbstractContextManager[None]:
    return call.g.origin(op, next(filter(None, call.outputs)))


def _unrolled_or_driven(call: OperatorCall, unrolled: Callable[[], R], driven: Callable[[], R]) -> R:
    """Unrolls a loop that folds. One that the host cannot drive either makes the model a family.

    Of a nest that is too long to unroll, the host drives the outer loops, if it can.
    """
    is_outermost = _steps_left.get() is None
    try:
        with control.tentatively(call.g), _sharing_steps(MAX_STEPS) if is_outermost else nullcontext():
            return unrolled()
    except (NeedsValues, NeedsSizes, _TooLong) as need:
        first = need
    except _NestTooLong:
        if not is_outermost:
            raise
        with suppress(NeedsValues, UnsupportedError), control.tentatively(call.g):
            return driven()
        with _sharing_steps(math.inf):
            return _unrolled_or_driven(call, unrolled, driven)
    _spend(_STEPS_FOR_A_STAGE)
    try:
        return driven()
    except (NeedsValues, UnsupportedError) as error:
        if isinstance(first, NeedsValues):
            first.why = (
                str(error)
                if isinstance(error, Error)
                else f"{error.wanted_by} needs a number at compile time"
            )
        raise first from None


@lowers("Loop")
def loop(
    call: OperatorCall, limit: Value | None = None, condition: Value | None = None, *state: Any, body: Body
) -> tuple[Any, ...]:
    for each in (limit, condition):
        if each is not None:
            same(each.numel(), 1, "the length of its trip count or condition, and 1,")
    require(len(body.outputs) > len(state), "its body must give a condition and each carried value")
    return _unrolled_or_driven(
        call,
        lambda: _unrolled_loop(call, limit, condition, state, body),
        lambda: _driven_loop(call, limit, condition, state, body),
    )


def _driven_loop(
    call: OperatorCall, limit: Value | None, condition: Value | None, state: Sequence[Any], body: Body
) -> tuple[Value, ...]:
    g = call.g

    def trip(step: Value, carried: list[Value]) -> tuple[Value | None, Sequence[Value], Sequence[Value]]:
        again, *results = _tensors(call.run(body, step, g.full((), True), *carried))
        if limit is None and again.node.op == Full(again.node.type, True):
            raise UnsupportedError("nothing ends it")
        return again, results[: len(carried)], results[len(carried) :]

    with _origin(call, "Loop"):
        (trips,) = [control.UNLIMITED] if limit is None else call.partly(limit, specialise=False)
        (starts,) = [True] if condition is None else call.partly(condition, specialise=False)
        if isinstance(trips, Value) or isinstance(starts, Value):
            trips = measure(g.full((), trips, torch.int64).clamp(0, control.UNLIMITED) * starts)
        else:
            trips = maximum(trips, 0) * int(starts)
    last, stacked = control.loop(g, trips, _tensors(state), trip, lambda: _origin(call, "Loop"))
    return *last, *stacked


def _unrolled_loop(
    call: OperatorCall, limit: Value | None, condition: Value | None, state: tuple[Any, ...], body: Body
) -> tuple[Any, ...]:
    g, carried = call.g, len(state)
    trips = None if limit is None else _known_number(call, limit, "trip count")
    condition = g.full((), True) if condition is None else condition
    rows = []
    for step in count():
        if (trips is not None and step >= trips) or not _known_number(call, condition, "condition"):
            break
        steps_of(step + 1)
        _spend(1)
        condition, *results = call.run(body, g.full((), step, torch.int64), condition, *state)
        state = tuple(results[:carried])
        rows.append(results[carried:])
    if rows or len(body.outputs) == 1 + carried:
        return *state, *map(_stacked, zip(*rows))
    # A loop of no steps still lowers its body once, to learn the types of the scan outputs.
    return *state, *map(
        _empty_stack, call.run(body, g.full((), 0, torch.int64), condition, *state)[1 + carried :]
    )


Scanned = tuple[list[Value], list[Value]]  # The last state, and the stacked results.


def _unrolled_scan(call: OperatorCall, body: Body, state: list[Value], scanned: Sequence[Value]) -> Scanned:
    rows = []
    for step in range(steps_of(scanned[0].shape[0])):
        _spend(1)
        results = call.run(body, *state, *(each[step] for each in scanned))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    if rows:
        return state, list(map(_stacked, zip(*rows)))
    blanks = [call.g.zeros(each.shape[1:], dtype=each.dtype) for each in scanned]
    return state, list(map(_empty_stack, call.run(body, *state, *blanks)[len(state) :]))


def _driven_scan(call: OperatorCall, body: Body, state: list[Value], scanned: Sequence[Value]) -> Scanned:
    def trip(step: Value, carried: list[Value]) -> tuple[None, Sequence[Value], Sequence[Value]]:
        slices = (each.index_select(0, step.reshape(1)).squeeze(0) for each in scanned)
        results = _tensors(call.run(body, *carried, *slices))
        return None, results[: len(carried)], results[len(carried) :]

    return control.loop(call.g, scanned[0].shape[0], state, trip, lambda: _origin(call, "Scan"))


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
    def scanning(operands: Sequence[Value]) -> list[Value]:
        require(0 < num_scan_inputs <= len(operands), f"it cannot scan {num_scan_inputs} of its inputs")
        state, scanned = list(operands[:-num_scan_inputs]), list(operands[-num_scan_inputs:])
        for lists, most in (
            ((scan_input_axes, scan_input_directions, directions), len(scanned)),
            ((scan_output_axes, scan_output_directions), len(body.outputs) - len(state)),
        ):
            require(max(map(len, lists)) <= most, "it lists more axes or directions than it has tensors")
        require(all(each.ndim for each in scanned), "it cannot scan a scalar")
        for i, axis in enumerate(scan_input_axes):
            scanned[i] = scanned[i].movedim(axis_of(axis, scanned[i].ndim), 0)
        for i, backwards in enumerate(scan_input_directions or directions):
            scanned[i] = scanned[i].flip(0) if backwards else scanned[i]
        for each in scanned:
            same(each.shape[0], scanned[0].shape[0], "the lengths of what it scans")
        state, collected = _unrolled_or_driven(
            call,
            lambda: _unrolled_scan(call, body, state, scanned),
            lambda: _driven_scan(call, body, state, scanned),
        )
        for i, backwards in enumerate(scan_output_directions):
            collected[i] = collected[i].flip(0) if backwards else collected[i]
        for i, axis in enumerate(scan_output_axes):
            collected[i] = collected[i].movedim(0, axis)
        return state + collected

    if call.opset >= 9:
        return tuple(scanning(operands))
    lengths, *batched = operands  # Opset 8 has a batch axis, and lengths for its members.
    if lengths is not None:
        raise UnsupportedError("a Scan with sequence lengths is not supported")
    require(batched and all(each.ndim for each in batched), "its inputs must have a batch axis")
    members = [scanning([each[i] for each in batched]) for i in range(steps_of(batched[0].shape[0]))]
    return tuple(map(_stacked, zip(*members)))
