"""The composites on one axis that the rewrites share."""

from __future__ import annotations

from tritonexec.builder import Value
from tritonexec.ir.primitives import Pad
from tritonexec.ir.primitives.indexing import UncheckedGather
from tritonexec.ir.primitives.views import replaced
from tritonexec.ir.symbolic.expr import Dim


def repeated(x: Value, axis: int, size: Dim) -> Value:
    """Inserts an axis along which `x` repeats."""
    x = x.unsqueeze(axis)
    return x.expand(replaced(x.shape, axis % x.ndim, size))


def positions(like: Value, axis: int) -> Value:
    """Each element's position along `axis`, in the shape of `like`."""
    size = like.shape[axis]
    line = like.builder.arange(size).reshape(replaced((1,) * like.ndim, axis % like.ndim, size))
    return line.expand(like.shape)


def taken(x: Value, index: Value) -> Value:
    """Gathers along the last axis. `index` must be in range, and starts with the other axes of `x`."""
    return x.builder.emit(UncheckedGather((*range(x.ndim - 1), None)), x, index)


def padded(x: Value, axis: int, size: Dim, fill: float) -> Value:
    """`x` with `axis` lengthened to `size`. Unlike `pad`, it needs no proof that nothing is cut off."""
    if x.shape[axis] == size:
        return x
    g, zeros = x.builder, (0,) * x.ndim
    after = replaced(zeros, axis % x.ndim, size - x.shape[axis])
    return g.emit(Pad(zeros, after), x, g.full((), fill, x.dtype))


def in_chunks(x: Value, axis: int, chunks: Dim, length: Dim, fill: float) -> Value:
    """Makes `axis` into two, `[chunks, length]`, and pads it to fit."""
    return padded(x, axis, chunks * length, fill).unflatten(axis, (chunks, length))
