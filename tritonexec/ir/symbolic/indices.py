"""Multi-dimensional indices, and the conditions under which one is valid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tritonexec.ir.symbolic.algebra import at_most, below, is_size
from tritonexec.ir.symbolic.expr import Dim, FloorDiv, Index, Var, from_terms, terms


@dataclass(frozen=True)
class Condition:
    """`value < bound`, or `value >= bound`. Triton keeps vector loads only under these two forms."""

    value: Dim
    bound: Dim
    is_below: bool

    def __invert__(self) -> Condition:
        return Condition(self.value, self.bound, not self.is_below)


def less(a: Dim, b: Dim) -> Condition | bool:
    """`a < b`, decided if it can be, and else with the loop variables on one side and sizes on the other."""
    if below(a, b) or at_most(b, a):
        return below(a, b)
    difference = terms(a - b)
    value = from_terms({m: c for m, c in difference.items() if not all(map(is_size, m))})
    if value == 0:
        return Condition(a, b, True)
    bound = value - (a - b)
    if all(coefficient < 0 for coefficient in terms(value).values()):
        return Condition(-value, 1 - bound, False)
    if isinstance(value, FloorDiv) and is_size(value.right):
        return Condition(value.left, bound * value.right, True)
    return Condition(value, bound, True)


def at_least(a: Dim, b: Dim) -> Condition | bool:
    opposite = less(a, b)
    return not opposite if isinstance(opposite, bool) else ~opposite


def product(dims: Sequence[Dim]) -> Dim:
    return math.prod(dims)  # type: ignore[type-var, return-value]


def stride_order(strides: Sequence[int]) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation of axes that undoes `order`."""
    return tuple(map(order.index, range(len(order))))


def dense_strides(shape: Sequence[Dim], order: Sequence[int] | None = None) -> Index:
    """Strides with no gaps. `order` lists the axes from the slowest to the fastest."""
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def offset_of(index: Sequence[Dim], strides: Sequence[Dim]) -> Dim:
    return sum(i * stride for i, stride in zip(index, strides, strict=True))


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    return offset_of(index, dense_strides(shape))


def unflatten(position: Dim, shape: Sequence[Dim]) -> Index:
    """The row-major index of `position`, which the caller knows to lie within `shape`."""
    index: list[Dim] = []
    outermost = True
    for size, stride in zip(shape, dense_strides(shape)):
        if size == 1 or 0 in shape:
            index.append(0)
        else:
            index.append(position // stride if outermost else position // stride % size)
            outermost = False
    return tuple(index)


def loop_index(shape: Sequence[Dim], prefix: str = "i") -> Index:
    """An index that ranges over all of `shape`: the variables `i0`, `i1` and so on."""
    return tuple(0 if size == 1 else Var(f"{prefix}{axis}", size) for axis, size in enumerate(shape))
