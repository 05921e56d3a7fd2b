"""Reads axes and sizes the way torch's ops accept them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tritonexec.errors import GraphError, UnsupportedError
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import at_most, below
from tritonexec.ir.symbolic.expr import Dim, Index


def to_axis(dim: int, rank: int) -> int:
    """`dim`, counted from the front. As in torch, a tensor of rank 0 accepts 0 and -1."""
    count = max(rank, 1)
    if type(dim) is not int or not -count <= dim < count:
        raise GraphError(f"{dim!r} is not an axis of a tensor of rank {rank}")
    return dim % count


def to_axes(dims: int | Sequence[int], rank: int) -> tuple[int, ...]:
    axes = tuple(to_axis(dim, rank) for dim in listed(dims))
    require(len(set(axes)) == len(axes), f"{dims} names an axis twice")
    return axes


def listed(*arguments: Any) -> tuple[Any, ...]:
    """The items of `f(2, 3)` or of `f((2, 3))`."""
    return (
        tuple(arguments[0]) if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments
    )


def to_sizes(*arguments: Any) -> Index:
    sizes = listed(*arguments)
    for size in sizes:
        if not isinstance(size, Dim) or isinstance(size, bool):
            raise GraphError(f"{size!r} is not an integer or a symbolic size")
    return sizes


def from_end(position: Dim, size: Dim) -> Dim:
    """`position` along an axis of `size`, where a negative one counts from the end."""
    to_sizes([position])
    if at_most(0, position):
        return position
    if not below(position, 0):
        raise UnsupportedError(f"the position {position} may be negative or not: narrow its sizes' bounds")
    return position + size


def broadcast_shapes(*shapes: Index) -> Index:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape != result:
            pairs = list(zip(result, (1,) * (len(result) - len(shape)) + shape))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                raise GraphError(f"cannot broadcast {' with '.join(str(list(each)) for each in shapes)}")
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result
