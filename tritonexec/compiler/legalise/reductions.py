"""Reductions that are too short for a loop, or too few to fill a GPU."""

from __future__ import annotations

import functools

from tritonexec.builder import OPS, Value
from tritonexec.compiler.legalise.axes import in_chunks
from tritonexec.compiler.rewriting import behind_views
from tritonexec.ir.primitives import Gather, Reduce, Remap
from tritonexec.ir.primitives.reductions import COMBINERS, POSITIONAL, identity
from tritonexec.ir.symbolic.algebra import ceil_div
from tritonexec.ir.symbolic.expr import Dim, upper
from tritonexec.ir.symbolic.indices import product
from tritonexec.options import Target

MAX_UNROLLED = 64
SPLIT_LENGTH = 1 << 15
SPLIT_NORM_LENGTH = 1 << 18  # Splitting a norm adds several launches, so it pays only for longer rows.
_MIN_CHUNK = 4096


def is_window(x: Value, length: Dim) -> bool:
    """Whether the rows of `x` are a sliding window's few taps. Unrolled, they vectorise across channels."""
    if not isinstance(length, int) or length > MAX_UNROLLED:
        return False
    return any(isinstance(view.op, Remap) for view in behind_views(x.node, x.node.device)[1])


def reduce(op: Reduce, x: Value, target: Target, split_length: int = SPLIT_LENGTH) -> Value:
    g, kind, result = x.builder, op.kind, op.infer(x.node.type)
    length = product([x.shape[axis] for axis in op.axes])
    if length in (0, 1) and kind in POSITIONAL:
        return g.full(result.shape, 0, result.dtype)
    if length == 0:
        return g.full(result.shape, identity(kind, x.dtype), x.dtype)
    kept = [axis for axis in range(x.ndim) if axis not in op.axes]
    rows = x.permute(*kept, *op.axes).reshape(*result.shape, length)
    if length == 1 or (kind in COMBINERS and is_window(x, length)):
        return functools.reduce(OPS[COMBINERS[kind]], rows.unbind(-1))
    chunks = min(2 * target.sm_count // upper(result.numel), upper(length) // _MIN_CHUNK)
    if upper(length) < split_length or chunks < 4:
        return g.emit(op, x)
    chunk = ceil_div(length, 16 * chunks) * 16
    parts = in_chunks(rows, -1, chunks, chunk, identity(kind, x.dtype))
    if kind not in POSITIONAL:
        return reduce_rows(kind, reduce_rows(kind, parts))
    best_chunk = reduce_rows(kind, reduce_rows(kind.removeprefix("arg"), parts))
    return best_chunk * chunk + g.emit(
        Gather((*range(result.rank), None)), reduce_rows(kind, parts), best_chunk
    )


def reduce_rows(kind: str, x: Value, target: Target | None = None) -> Value:
    """Reduces the last axis in the dtype of `x`. Given a target, it legalises that reduction too."""
    op = Reduce(kind, (x.ndim - 1,))
    return x.builder.emit(op, x) if target is None else reduce(op, x, target)
