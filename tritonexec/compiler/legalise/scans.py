"""Scans whose rows are too few to fill a GPU."""

from __future__ import annotations

from tritonexec.builder import OPS, Value
from tritonexec.compiler.legalise.axes import in_chunks
from tritonexec.compiler.legalise.reductions import SPLIT_LENGTH
from tritonexec.ir.primitives import Scan
from tritonexec.ir.primitives.reductions import COMBINERS, identity
from tritonexec.ir.symbolic.algebra import ceil_div
from tritonexec.ir.symbolic.expr import upper
from tritonexec.ir.symbolic.indices import product
from tritonexec.options import Target

_CHUNK = 1024


def scan(op: Scan, x: Value, target: Target) -> Value:
    """Scans each chunk, then the chunks' totals, and combines each chunk with the total before it."""
    g, (*rows, length) = x.builder, x.shape
    if length == 1:
        return x
    if upper(length) < SPLIT_LENGTH or 2 * upper(product(rows)) > target.sm_count:
        return g.emit(op, x)
    chunks, neutral = ceil_div(length, _CHUNK), identity(op.kind, x.dtype)
    within = g.emit(op, in_chunks(x, -1, chunks, _CHUNK, neutral))
    previous_totals = within[..., -1].pad((1, 0), value=neutral).narrow(-1, 0, chunks)
    before = scan(op, previous_totals, target).unsqueeze(-1)
    return OPS[COMBINERS[op.kind]](before, within).flatten(-2).narrow(-1, 0, length)
