"""Top-k by counting: an element's rank is the number of elements that beat it.

That is quadratic, but has no step that waits for another. So a long row is ranked in short chunks, whose
winners go on to the next round.
"""

from __future__ import annotations

import math

import torch

from tritonexec.compiler.legalise.nodes import apply, cast, full, in_chunks, positions, reshape, spread
from tritonexec.compiler.legalise.reductions import along_last, reduce
from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Gather, Reshape, TopK
from tritonexec.ir.primitives.reductions import identity
from tritonexec.ir.symbolic.algebra import ceil_div
from tritonexec.ir.symbolic.expr import Dim, upper
from tritonexec.ir.types import TensorType
from tritonexec.options import Target


def top_k(node: Node, target: Target) -> Node:
    assert isinstance(node.op, TopK)
    k, largest = node.op.k, node.op.largest
    values = node.derive(Reshape(node.inputs[0].type.shape), *node.inputs)
    dtype, batch = values.type.dtype, values.type.shape[:-1]
    if k == 1 and (largest or not dtype.is_floating_point):
        return reshape(reduce(along_last("argmax" if largest else "argmin", values), target), node.type.shape)
    worst = (
        math.nan if dtype.is_floating_point and not largest else identity("max" if largest else "min", dtype)
    )
    chunk = max(64, 1 << (4 * upper(k) - 1).bit_length())
    places = positions(values, -1)
    while upper(length := values.type.shape[-1]) > 2 * chunk:
        chunks = ceil_div(length, chunk)
        parts = in_chunks(values, -1, chunks, chunk, worst), in_chunks(places, -1, chunks, chunk, 0)
        winners = _best(parts[0], k, largest, target)
        values, places = (reshape(_take(each, winners), (*batch, chunks * k)) for each in parts)
    return _take(places, _best(values, k, largest, target))


def _take(x: Node, index: Node) -> Node:
    return x.derive(Gather((*range(x.type.rank - 1), None)), x, index)


def _best(x: Node, k: Dim, largest: bool, target: Target) -> Node:
    length = x.type.shape[-1]
    if length == 1:
        return full(x, 0, TensorType((*x.type.shape[:-1], k), torch.int64))
    own, rival = spread(x, -1, length), spread(x, -2, length)
    high, low = (rival, own) if largest else (own, rival)
    beats, ties = apply("gt", high, low), apply("eq", high, low)
    if x.type.dtype.is_floating_point:
        high_nan, low_nan = apply("ne", high, high), apply("ne", low, low)
        beats = apply("bitwise_or", beats, apply("gt", high_nan, low_nan))
        ties = apply("bitwise_or", ties, apply("bitwise_and", high_nan, low_nan))
    earlier = apply("lt", positions(own, -1), positions(own, -2))
    ahead = apply("bitwise_or", beats, apply("bitwise_and", ties, earlier))
    ranks = spread(along_last("sum", cast(ahead, torch.int32)), -2, k)
    return reduce(along_last("argmax", apply("eq", ranks, cast(positions(ranks, -2), torch.int32))), target)
