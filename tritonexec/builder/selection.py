"""Ops whose results have a size that depends on values. Each computes into storage of the largest size."""

from __future__ import annotations

import torch

from tritonexec.builder.arguments import to_axis
from tritonexec.builder.core import Value, broadcast, op
from tritonexec.builder.measuring import check, measure
from tritonexec.errors import UnsupportedError
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import maximum, minimum
from tritonexec.ir.symbolic.expr import Dim, Index
from tritonexec.ir.types import INTEGERS

MAX_SORT_KEYS = 64  # The elements of a slice that `unique` compares along an axis, each with a sort.


def _partition(mask: Value) -> tuple[Value, Value]:
    """The positions of a vector's true elements and then those of the others; and the count of the first."""
    g, (length,) = mask.builder, mask.shape
    ones, position = mask.to(torch.int64), g.arange(length)
    rank, count = ones.cumsum(0), ones.sum()
    target = (rank - 1).where(mask, count + position - rank)
    return g.zeros(length, dtype=torch.int64).scatter(0, target, position), count


def true_positions(mask: Value) -> Value:
    """The row-major positions of the elements that are not 0."""
    if mask.numel() == 0:
        return mask.builder.arange(0)
    positions, count = _partition(mask.flatten().bool())
    size = measure(count, bound=mask.numel())
    return positions.narrow(0, 0, size)


def true_positions_as(mask: Value, length: Dim) -> Value:
    """`true_positions`, broadcast to `length`. Their count is checked, and no run waits for it."""
    positions, count = _partition(mask.flatten().bool())
    check((count == length) | (count == 1), "the mask's true elements do not match the other indices")
    rank = mask.builder.arange(length).clamp(max=count - 1).clamp(min=0)
    return positions.pad([0, 1]).index_select(0, rank)  # The mask may be empty.


def unravel(flat: Value, shape: Index) -> list[Value]:
    """The position on each axis."""
    positions = []
    for size in reversed(shape[1:]):
        positions.append(flat % maximum(size, 1))
        flat = flat // maximum(size, 1)
    return [flat, *reversed(positions)][: len(shape)]


def _rows(flat: Value, shape: Index) -> Value:
    g = flat.builder
    return g.stack(unravel(flat, shape), 1) if shape else g.zeros(flat.shape[0], 0, dtype=torch.int64)


@op
def nonzero(x: Value) -> Value:
    return _rows(true_positions(x), x.shape)


@op
def nonzero_static(x: Value, *, size: Dim, fill_value: int = -1) -> Value:
    """Has a fixed size, so no run waits for it."""
    g = x.builder
    if x.numel() == 0:
        return g.full((size, x.ndim), fill_value, torch.int64)
    positions, count = _partition(x.flatten().bool())
    kept = minimum(size, x.numel())
    rows = _rows(positions.narrow(0, 0, kept).pad([0, size - kept]).reshape(size), x.shape)
    return rows.where(g.arange(size).unsqueeze(1) < count, fill_value)


@op
def masked_select(x: Value, mask: Value) -> Value:
    require(mask.dtype == torch.bool, f"the mask must be boolean, got {mask.node.type}")
    x, mask = broadcast(x, mask)
    return x.flatten() if x.numel() == 0 else x.flatten().index_select(0, true_positions(mask))


def repeated_positions(repeats: Value, total: Dim | None = None) -> Value:
    """Each position of a vector, as often as its element says."""
    require(repeats.ndim == 1 and repeats.dtype in INTEGERS, f"{repeats.node.type} cannot count repeats")
    g, repeats = repeats.builder, repeats.to(torch.int64)
    counts = repeats.clamp(min=0).where(check(repeats >= 0, "a count of repeats is negative"), 0)
    if total is None:
        total = measure(counts.sum())
    else:
        check(counts.sum() == total, f"the repeats do not add up to {total}")
    ends = counts.cumsum(0).clamp(max=total)
    steps = g.zeros(total + 1, dtype=torch.int32).scatter_add(0, ends, ends.ones_like(torch.int32))
    return steps.narrow(0, 0, total).cumsum(0).clamp(max=maximum(repeats.shape[0] - 1, 0))


@op
def bincount(x: Value, weights: Value | None = None, minlength: Dim = 0) -> Value:
    require(x.ndim == 1 and x.dtype in INTEGERS, f"expected a vector of integers, got {x.node.type}")
    g, x = x.builder, x.to(torch.int64)
    size = measure((x + 1).pad([0, 1]).amax(0).clamp(min=minlength))
    if weights is None:
        weights = x.ones_like()
    elif weights.dtype != torch.float32:
        weights = weights.to(torch.float64)
    return g.zeros(size, dtype=weights.dtype).scatter_add(0, x, weights)


def distinct(x: Value, dim: int | None, sort: bool) -> tuple[Value, Value, Value, Value]:
    """The distinct elements or slices, where each first occurs, which one each original is, and their counts.

    Without `sort`, only neighbours are merged.
    """
    g, shape = x.builder, x.shape
    x, axis = (x.flatten(), 0) if dim is None else (x, to_axis(dim, x.ndim))
    length = x.shape[axis]
    if length == 0:
        return x, g.arange(0), g.arange(0).reshape(shape if dim is None else (0,)), g.arange(0)
    rows, order = x.movedim(axis, 0).unsqueeze(-1).flatten(1), g.arange(length)
    if sort:
        if not isinstance(width := rows.shape[1], int) or width > MAX_SORT_KEYS:
            raise UnsupportedError(f"slices of up to {MAX_SORT_KEYS} elements can be sorted, got {width}")
        for column in reversed(range(width)):  # Sorts are stable, so the first column decides last.
            order = order.index_select(0, rows[:, column].index_select(0, order).argsort())
        rows = rows.index_select(0, order)
    position = g.arange(length)
    is_first = (rows != rows.index_select(0, (position - 1).clamp(min=0))).any(1) | (position == 0)
    starts = true_positions(is_first)
    (count,), inverse = starts.shape, is_first.cumsum(0) - 1
    ends = g.cat([starts, g.full((1,), length, torch.int64)]).narrow(0, 1, count)
    firsts, inverse = order.index_select(0, starts), order.scatter(0, order, inverse) if sort else inverse
    return (
        x.index_select(axis, firsts),
        firsts,
        inverse.reshape(shape) if dim is None else inverse,
        ends - starts,
    )


def _chosen(
    results: tuple[Value, ...], return_inverse: bool, return_counts: bool
) -> Value | tuple[Value, ...]:
    values, _, inverse, counts = results
    chosen = values, *[inverse] * return_inverse, *[counts] * return_counts
    return chosen if len(chosen) > 1 else values


@op
def unique(
    x: Value,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Value | tuple[Value, ...]:
    """The result is always sorted."""
    return _chosen(distinct(x, dim, sort=True), return_inverse, return_counts)


@op
def unique_consecutive(
    x: Value, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Value | tuple[Value, ...]:
    return _chosen(distinct(x, dim, sort=False), return_inverse, return_counts)
