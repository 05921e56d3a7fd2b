"""Reductions that are too short for a loop, or whose rows are too few to fill a GPU."""

from __future__ import annotations

import functools
import math

from tritonexec.builder import OPS, Value
from tritonexec.compiler.legalise.axes import in_chunks, taken
from tritonexec.compiler.rewriting import function_of, is_remapped
from tritonexec.ir.primitives import Expand, Reduce
from tritonexec.ir.primitives.reductions import COMBINERS, POSITIONAL, identity
from tritonexec.ir.symbolic.algebra import ceil_div
from tritonexec.ir.symbolic.expr import Dim, upper
from tritonexec.ir.symbolic.indices import product
from tritonexec.options import Target

MAX_UNROLLED = 64
SPLIT_LENGTH = 1 << 15
SPLIT_NORM_LENGTH = 1 << 18  # Splitting a norm adds several launches, so it pays only for longer rows.
_SPLIT_SOFTMAX_LENGTH = 1 << 16  # A softmax adds only two.
_MIN_CHUNK = 4096


def is_window(x: Value, length: Dim) -> bool:
    """Whether the rows of `x` are a sliding window's few taps. Unrolled, they vectorise across channels."""
    if not isinstance(length, int) or length > MAX_UNROLLED:
        return False
    return is_remapped(x.node, x.node.device)


def reduce(op: Reduce, x: Value, target: Target, split_length: int = SPLIT_LENGTH) -> Value:
    g, kind, result = x.builder, op.kind, op.infer(x.node.type)
    length = product([x.shape[axis] for axis in op.axes])
    if length in (0, 1) and kind in POSITIONAL:
        return g.full(result.shape, 0, result.dtype)
    if length == 0:
        return g.full(result.shape, identity(kind, x.dtype), x.dtype)
    kept = [axis for axis in range(x.ndim) if axis not in op.axes]

    def as_rows(each: Value) -> Value:
        return each.permute(*kept, *op.axes).reshape(*result.shape, length)

    rows = as_rows(x)
    if length == 1 or (kind in COMBINERS and is_window(x, length)):
        return functools.reduce(OPS[COMBINERS[kind]], rows.unbind(-1))
    softmax = _shifted_exponent(op, x)
    if kind == "max" or softmax:
        split_length = min(split_length, _SPLIT_SOFTMAX_LENGTH)
    chunks = min(2 * target.sm_count // upper(result.numel), upper(length) // _MIN_CHUNK)
    if upper(length) < split_length or chunks < 4:
        return g.emit(op, x)
    chunk = ceil_div(length, 16 * chunks) * 16
    if softmax:
        logits, shift = softmax
        parts = in_chunks(as_rows(logits), -1, chunks, chunk, -math.inf)
        return _sum_of_exponentials(parts, shift.reshape(*result.shape, 1))
    parts = in_chunks(rows, -1, chunks, chunk, identity(kind, x.dtype))
    if kind not in POSITIONAL:
        return reduce_rows(kind, reduce_rows(kind, parts))
    best_chunk = reduce_rows(kind, reduce_rows(kind.removeprefix("arg"), parts))
    return best_chunk * chunk + taken(reduce_rows(kind, parts), best_chunk)


def _shifted_exponent(op: Reduce, x: Value) -> tuple[Value, Value] | None:
    """`(logits, shift)`, if this is a softmax's `sum(exp(logits - shift))` with one shift for each row."""
    if op.kind != "sum" or function_of(x.node) != "exp" or function_of(x.node.inputs[0]) != "sub":
        return None
    logits, spread = x.node.inputs[0].inputs
    if not isinstance(spread.op, Expand) or any(each.device != x.node.device for each in (logits, spread)):
        return None
    (shift,) = spread.inputs
    if shift.type.shape != tuple(1 if axis in op.axes else size for axis, size in enumerate(x.shape)):
        return None
    return Value(x.builder, logits), Value(x.builder, shift)


def _sum_of_exponentials(parts: Value, shift: Value) -> Value:
    """Shifts each chunk by its own maximum, so that its sum need not wait for the maximum of the row."""
    maxima = reduce_rows("max", parts)
    own_shifts = maxima.masked_fill(maxima.isinf(), 0)
    sums = reduce_rows("sum", (parts - own_shifts.unsqueeze(-1)).exp())
    return reduce_rows("sum", sums * (maxima - shift).exp())


def reduce_rows(kind: str, x: Value, target: Target | None = None) -> Value:
    """Reduces the last axis in the dtype of `x`. Given a target, it legalises that reduction too."""
    op = Reduce(kind, (x.ndim - 1,))
    return x.builder.emit(op, x) if target is None else reduce(op, x, target)
