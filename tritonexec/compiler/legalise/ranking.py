"""Top-k by counting: an element's rank is the number of elements that beat it.

That is quadratic, but has no step that waits for another. So a long row is ranked in short chunks, whose
winners go on to the next round.
"""

from __future__ import annotations

import math

import torch

from tritonexec.builder import Value
from tritonexec.compiler.legalise.axes import in_chunks, positions, repeated
from tritonexec.compiler.legalise.reductions import reduce_rows
from tritonexec.ir.primitives import Gather, TopK
from tritonexec.ir.primitives.reductions import identity
from tritonexec.ir.symbolic.algebra import ceil_div
from tritonexec.ir.symbolic.expr import upper
from tritonexec.options import Target


def top_k(op: TopK, values: Value, target: Target) -> Value:
    # NaN ranks as the largest value, but `argmin` would choose it.
    nan_loses = values.dtype.is_floating_point and not op.largest
    if op.k == 1 and not nan_loses:
        return reduce_rows("argmax" if op.largest else "argmin", values, target).unsqueeze(-1)
    worst = math.nan if nan_loses else identity("max" if op.largest else "min", values.dtype)
    chunk = max(64, 1 << (4 * upper(op.k) - 1).bit_length())
    indices = positions(values, -1)
    while upper(length := values.shape[-1]) > 2 * chunk:
        chunks = ceil_div(length, chunk)
        parts = in_chunks(values, -1, chunks, chunk, worst), in_chunks(indices, -1, chunks, chunk, 0)
        winners = _by_counting(op, parts[0], target)
        values, indices = (_take(each, winners).flatten(-2) for each in parts)
    return _take(indices, _by_counting(op, values, target))


def _take(x: Value, index: Value) -> Value:
    return x.builder.emit(Gather((*range(x.ndim - 1), None)), x, index)


def _by_counting(op: TopK, x: Value, target: Target) -> Value:
    length = x.shape[-1]
    if length == 1:
        return x.builder.full((*x.shape[:-1], op.k), 0, torch.int64)
    own, other = repeated(x, -1, length), repeated(x, -2, length)
    high, low = (other, own) if op.largest else (own, other)
    beats, ties = high > low, high == low
    if x.dtype.is_floating_point:
        high_nan, low_nan = high.isnan(), low.isnan()
        beats, ties = beats | (high_nan > low_nan), ties | (high_nan & low_nan)
    is_ahead = beats | (ties & (positions(own, -1) < positions(own, -2)))
    ranks = repeated(reduce_rows("sum", is_ahead.to(torch.int32)), -2, op.k)
    return reduce_rows("argmax", ranks == positions(ranks, -2).to(torch.int32), target)
