"""Views of a part of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tritonexec.builder.arguments import from_end, to_sizes
from tritonexec.builder.core import OPS, Value, op
from tritonexec.builder.shapes import own_axis
from tritonexec.errors import GraphError, UnsupportedError
from tritonexec.ir.primitives import Slice
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import at_most, below, ceil_div, maximum, minimum
from tritonexec.ir.symbolic.expr import Dim

MAX_PIECES = 1 << 16
TO_THE_END = 1 << 62  # Exporters write "to the end" as the largest int64.


def slice_bounds(size: Dim, start: Dim | None, end: Dim | None, step: int) -> tuple[Dim, Dim]:
    """The first position and the length of Python's `[start:end:step]`."""
    require(type(step) is int and step != 0, f"a slice's step must be an integer other than 0, got {step!r}")
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def clamped(position: Dim) -> Dim:
        if isinstance(position, int) and abs(position) >= TO_THE_END:
            return last if position > 0 else first
        if at_most(0, position):
            return minimum(position, last)
        is_negative = 1 if below(position, 0) else minimum(maximum(-position, 0), 1)
        return minimum(maximum(position + is_negative * size, first), last)

    to_sizes([each for each in (start, end) if each is not None])
    begin = (first if step > 0 else last) if start is None else clamped(start)
    stop = (last if step > 0 else first) if end is None else clamped(end)
    return begin, ceil_div(maximum(stop - begin if step > 0 else begin - stop, 0), abs(step))


def take_slice(x: Value, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
    """For bounds that are already checked."""
    if (start, length, step) == (0, x.shape[axis], 1):
        return x
    return x.builder.emit(
        Slice(axis, 0 if length == 0 else start, length, 1 if length in (0, 1) else step), x
    )


@op
def slice_(x: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1) -> Value:
    """Python's slice along one axis. Unlike torch's, it can step backwards."""
    axis = own_axis(x, dim)
    return take_slice(x, axis, *slice_bounds(x.shape[axis], start, end, step), step)


@op
def narrow(x: Value, dim: int, start: Dim, length: Dim) -> Value:
    axis = own_axis(x, dim)
    first, size = from_end(start, x.shape[axis]), x.shape[axis]
    outside = below(first, 0) or below(to_sizes([length])[0], 0) or below(size, first + length)
    require(not outside, f"{length} elements from {start} do not fit in a size of {size}")
    return take_slice(x, axis, first, length)


@op
def select(x: Value, dim: int, index: Dim) -> Value:
    axis = own_axis(x, dim)
    position, size = from_end(index, x.shape[axis]), x.shape[axis]
    require(
        not (below(position, 0) or at_most(size, position)), f"{index} is out of range for a size of {size}"
    )
    return take_slice(x, axis, position, 1).squeeze(axis)


@op
def getitem(x: Value, key: Any) -> Value:
    """`x[key]`, with integers, slices, `None`, `...`, and values or lists that hold positions."""
    items = [_positions(x, item) for item in (key if isinstance(key, tuple) else [key])]
    used = sum(item is not None and item is not ... for item in items)
    gaps = [position for position, item in enumerate(items) if item is ...]
    require(len(gaps) <= 1 and used <= x.ndim, f"too many indices for {x}")
    for gap in gaps:
        items[gap : gap + 1] = [slice(None)] * (x.ndim - used)
    indices: list[Value | None] = []
    for item in items:
        if item is None:
            x = x.unsqueeze(len(indices))
        elif isinstance(item, slice):
            x = slice_(x, len(indices), item.start, item.stop, 1 if item.step is None else item.step)
        elif not isinstance(item, Value):
            x = select(x, len(indices), item)
            continue
        indices.append(item if isinstance(item, Value) else None)
    return OPS["index"](x, indices) if any(each is not None for each in indices) else x


def _positions(x: Value, item: Any) -> Any:
    if isinstance(item, list):
        require(all(type(each) is int for each in item), "a list of positions holds integers only")
        return x.builder.constant(item) if item else x.builder.arange(0)
    return item


def _count(pieces: Dim) -> int:
    if not isinstance(pieces, int):
        raise UnsupportedError(f"the number of pieces, {pieces}, would change between calls")
    if not 0 <= pieces <= MAX_PIECES:
        raise GraphError(f"{pieces} pieces are outside the limit of {MAX_PIECES}")
    return pieces


@op
def split(x: Value, split_size_or_sections: Dim | Sequence[Dim], dim: int = 0) -> tuple[Value, ...]:
    axis, given = own_axis(x, dim), to_sizes(split_size_or_sections)
    size = x.shape[axis]
    if isinstance(split_size_or_sections, list | tuple):
        sizes = given
    else:
        require(size == 0 or not below(given[0], 1), f"cannot split into pieces of {given[0]}")
        whole = _count(maximum(ceil_div(size, given[0]), 1)) - 1 if size != 0 else 0
        sizes = (*given * whole, size - given[0] * whole)
    total = sum(sizes)
    require(not below(total, size) and not below(size, total), f"{list(sizes)} do not add up to {size}")
    return tuple(
        take_slice(x, axis, start, length) for start, length in zip(accumulate(sizes, initial=0), sizes)
    )


@op
def chunk(x: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    size = x.shape[own_axis(x, dim)]
    require(_count(chunks) > 0, "there must be at least one chunk")
    each = ceil_div(size, chunks)
    if isinstance(size, int) and size:
        return split(x, each, dim)
    # Torch gives fewer chunks at some sizes; a graph cannot, so there the last ones are empty.
    return tuple(slice_(x, dim, i * each, (i + 1) * each) for i in range(chunks))


@op
def tensor_split(x: Value, indices_or_sections: int | Sequence[Dim], dim: int = 0) -> tuple[Value, ...]:
    size, cuts = x.shape[own_axis(x, dim)], to_sizes(indices_or_sections)
    if not isinstance(indices_or_sections, list | tuple):
        count = _count(cuts[0])
        require(count > 0, "there must be at least one section")
        cuts = tuple(i * (size // count) + minimum(i, size % count) for i in range(1, count))
    return tuple(slice_(x, dim, start, end) for start, end in zip((None, *cuts), (*cuts, None)))


@op
def unbind(x: Value, dim: int = 0) -> tuple[Value, ...]:
    return tuple(select(x, dim, i) for i in range(_count(x.shape[own_axis(x, dim)])))
