"""Top-k and sort, as sorts of integers.

An element becomes one integer, a key: its value in the high bits, and its position in the low ones. So no two
keys are equal, the best element has the largest, and a key tells where it came from.

- A row that fits in registers is sorted there, by one `Sort`.
- A longer one is sorted in blocks, which are then merged in pairs.
- If k is small, all but k groups of neighbours are dropped first, by their maxima.
"""

from __future__ import annotations

import math

import torch

from tritonexec.builder import Value
from tritonexec.compiler.legalise.axes import in_chunks, positions, taken
from tritonexec.compiler.legalise.reductions import reduce_rows
from tritonexec.ir.primitives import TopK
from tritonexec.ir.primitives.reductions import Sort
from tritonexec.ir.symbolic.algebra import ceil_div, minimum
from tritonexec.ir.symbolic.expr import Dim, upper
from tritonexec.ir.types import INTEGER_OF_WIDTH
from tritonexec.options import Target

_MIN_BLOCK, _MAX_BLOCK = 1024, 4096  # How many keys of a long row one program sorts.
_MIN_GROUP = 4  # Smaller groups would drop too little to pay for finding their maxima.


def top_k(op: TopK, x: Value, target: Target) -> Value:
    if upper(x.shape[-1]) <= 1:
        return x.builder.full((*x.shape[:-1], op.k), 0, torch.int64)
    scores = _as_ordered_integers(x)
    scores = scores if op.largest else ~scores
    if op.k == 1:
        return reduce_rows("argmax", scores, target).unsqueeze(-1)
    if scores.dtype != torch.int64:
        return _best_positions(scores, op.k, target)
    # 64 bits leave no room for a position. The sort is stable, so it can take the low half and then the high.
    low, high = scores.to(torch.int32) ^ _least(torch.int32), (scores >> 32).to(torch.int32)
    order = _best_positions(low, x.shape[-1], target)
    return taken(order, _best_positions(taken(high, order), op.k, target))


def _least(dtype: torch.dtype) -> int:
    return torch.iinfo(dtype).min


def _as_ordered_integers(x: Value) -> Value:
    """Signed integers of the same width and order. Both zeros are equal, and any NaN is the largest."""
    dtype = INTEGER_OF_WIDTH[x.dtype.itemsize]
    if x.dtype == torch.bool:
        return x.to(dtype)
    if not x.dtype.is_floating_point:
        return x if x.dtype == dtype else x.view(dtype) ^ _least(dtype)
    bits, most = x.view(dtype), torch.iinfo(dtype).max
    return bits.where(bits >= 0, -(bits & most)).masked_fill(x.isnan(), most)


def _best_positions(scores: Value, k: Dim, target: Target) -> Value:
    """Where the `k` highest scores of each row are, highest first."""
    length = scores.shape[-1]
    if (group := _group_size(upper(length), upper(k))) >= _MIN_GROUP:
        # An element of any other group is beaten by the maximum of each of the k best.
        count = ceil_div(length, group)
        groups = in_chunks(scores, -1, count, group, _least(scores.dtype))
        chosen = _best_positions(reduce_rows("max", groups), minimum(k, count), target)
        places = (chosen.unsqueeze(-1) * group + scores.builder.arange(group)).flatten(-2)
        scores, length = taken(groups.flatten(-2), places), count * group
    else:
        places = positions(scores, -1)
    # Keys of 32 bits halve the work of the sort.
    spare_bits = 32 - 8 * scores.dtype.itemsize
    dtype, radix = (
        (torch.int32, 1 << spare_bits) if upper(length) <= 1 << spare_bits else (torch.int64, 1 << 32)
    )
    keys = scores.to(dtype) * radix + (radix - 1 - places.to(dtype))
    return (~_largest(keys, k, target) & (radix - 1)).to(torch.int64)


def _group_size(length: int, k: int) -> int:
    """Balances the two sorts that follow: of a maximum for each group, and of the elements of k groups."""
    if length <= _MAX_BLOCK:
        return 1
    size = 1 << (math.isqrt(max(length // k, 1)).bit_length() - 1)
    while length > size * _MAX_BLOCK and 2 * size * k <= _MAX_BLOCK:
        size *= 2
    while size * k > _MAX_BLOCK >= k * _MIN_GROUP:
        size //= 2
    return size


def _largest(keys: Value, k: Dim, target: Target) -> Value:
    """The `k` largest keys of each row, largest first."""
    g, length = keys.builder, keys.shape[-1]
    if upper(length) <= _MAX_BLOCK:
        return g.emit(Sort(k), keys)
    run = _MIN_BLOCK  # Larger blocks save merges, but must not leave SMs idle.
    while run < _MAX_BLOCK and upper(keys.numel()) >= 2 * run * target.sm_count:
        run *= 2
    blocks = in_chunks(keys, -1, ceil_div(length, run), run, _least(keys.dtype))
    keys = g.emit(Sort(run), blocks).flatten(-2)
    while run < upper(length):
        keys = _merged(keys, run, length, length if 2 * run < upper(length) else k)
        run *= 2
    return keys


def _merged(keys: Value, run: int, length: Dim, count: Dim) -> Value:
    """Merges each pair of sorted runs among the first `length` keys, and gives `count` of the results.

    Each result finds for itself how far the merge has come in both runs when it is taken (the merge path).
    That is a binary search for `a`, the end of what the first run has given. The second has given the rest.
    """
    g, shape = keys.builder, (*keys.shape[:-1], count)
    dtype = torch.int32 if 4 * upper(length) <= torch.iinfo(torch.int32).max else torch.int64
    place, limit = g.arange(count).expand(shape).to(dtype), g.full(shape, length, dtype)
    start = place & -(2 * run)
    middle, end = (start + run).minimum(limit), (start + 2 * run).minimum(limit)
    diagonal, last = middle + place, end - 1
    a, last_of_first = (diagonal - last).maximum(start), place.minimum(middle - 1)
    for bit in reversed(range(run.bit_length())):
        probe = (a + ((1 << bit) - 1)).minimum(last_of_first)
        is_taken = taken(keys, probe) > taken(keys, (diagonal - probe).minimum(last))
        a = (probe + 1).where(is_taken, a)
    # The result is the smaller of the two keys that were given last. One run may have given none.
    first, second = a - 1, diagonal - a
    return taken(keys, first.where(a > start, second)).minimum(
        taken(keys, second.where(second >= middle, first))
    )
