"""Views that regroup, reorder or repeat the elements of a tensor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from tritonexec.builder.arguments import listed, to_axes, to_axis, to_sizes
from tritonexec.builder.core import Value, alias, broadcast_to, op
from tritonexec.builder.selection import repeated_positions
from tritonexec.ir.primitives import Bitcast, Permute, Remap, Reshape, Slice
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.views import replaced
from tritonexec.ir.symbolic.algebra import below, maximum, minimum
from tritonexec.ir.symbolic.expr import Dim, Index
from tritonexec.ir.symbolic.indices import loop_index, product
from tritonexec.ir.types import INTEGER_OF_WIDTH

ShapeOrDtype: TypeAlias = Dim | Sequence[Dim] | torch.dtype  # `x.view(dtype)` reinterprets the bits.


def remap(x: Value, shape: Index, source: Callable[[Index], Sequence[Dim]]) -> Value:
    """The view of `shape` whose element at `index` is the element of `x` at `source(index)`."""
    if 0 in shape:
        return x.builder.full(shape, 0, x.dtype)
    index = loop_index(shape)
    found = tuple(source(index))
    return x if (shape, found) == (x.shape, index) else x.builder.emit(Remap(shape, found), x)


@op
def contiguous(x: Value) -> Value:
    """Values have no layout and are never written, so this, `clone` and `detach` change nothing."""
    return x


def _filled_in(shape: Index, count: Dim) -> Index:
    """`shape`, with its -1 replaced by the size that gives it `count` elements."""
    if -1 not in shape:
        return shape
    known = -product(shape)
    require(shape.count(-1) == 1 and not below(known, 1), f"the -1 in {list(shape)} could be any size")
    require(not below(0, count % known), f"{count} elements do not fill the shape {list(shape)}")
    return replaced(shape, shape.index(-1), count // known)


def _bits_as(x: Value, dtype: torch.dtype) -> Value:
    if x.dtype == torch.bool and dtype != torch.bool:
        x = x.to(torch.uint8)
    if dtype == torch.bool:
        return x if x.dtype == dtype else _bits_as(x, torch.uint8) != 0
    if dtype.itemsize != x.dtype.itemsize:
        require(x.ndim > 0, "a tensor of rank 0 cannot be viewed as a dtype of another width")
        regroup = _split_bits if dtype.itemsize < x.dtype.itemsize else _join_bits
        x = regroup(_bits_as(x, INTEGER_OF_WIDTH[x.dtype.itemsize]), INTEGER_OF_WIDTH[dtype.itemsize])
    return x if dtype == x.dtype else x.builder.emit(Bitcast(dtype), x)


def _split_bits(x: Value, narrow: torch.dtype) -> Value:
    """Each integer as several along the last axis, the lowest bits first."""
    shifts = x.builder.arange(0, 8 * x.dtype.itemsize, 8 * narrow.itemsize, dtype=x.dtype)
    return flatten((unsqueeze(x, -1) >> shifts).to(narrow), -2)


def _join_bits(x: Value, wide: torch.dtype) -> Value:
    count, bits = wide.itemsize // x.dtype.itemsize, 8 * x.dtype.itemsize
    require(x.shape[-1] % count == 0, f"the last size, {x.shape[-1]}, must be a multiple of {count}")
    parts = reshape(x, *x.shape[:-1], x.shape[-1] // count, count).to(wide) & (2**bits - 1)
    return functools.reduce(operator.or_, (parts[..., at] << at * bits for at in range(count)))


@op
def reshape(x: Value, *shape: ShapeOrDtype) -> Value:
    if shape and isinstance(shape[0], torch.dtype):
        return _bits_as(x, shape[0])
    sizes = _filled_in(to_sizes(*shape), x.numel())
    return x if sizes == x.shape else x.builder.emit(Reshape(sizes), x)


@op
def reshape_as(x: Value, other: Value) -> Value:
    return reshape(x, other.shape)


@op
def flatten(x: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, end = to_axis(start_dim, x.ndim), to_axis(end_dim, x.ndim) + 1
    require(start < end, f"start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(x, (*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]))


@op
def ravel(x: Value) -> Value:
    return flatten(x)


@op
def unflatten(x: Value, dim: int, sizes: Sequence[Dim]) -> Value:
    axis = own_axis(x, dim)
    parts = _filled_in(to_sizes(sizes), x.shape[axis])
    fits = not below(product(parts), x.shape[axis]) and not below(x.shape[axis], product(parts))
    require(parts and fits, f"cannot split axis {dim} of {list(x.shape)} into {list(sizes)}")
    return reshape(x, (*x.shape[:axis], *parts, *x.shape[axis + 1 :]))


def own_axis(x: Value, dim: int) -> int:
    """`dim` counted from the front, for an op that a tensor of rank 0 does not allow."""
    require(x.ndim, "a tensor of rank 0 has no axes")
    return to_axis(dim, x.ndim)


@op
def squeeze(x: Value, *dims: int | Sequence[int], dim: int | Sequence[int] | None = None) -> Value:
    chosen = listed(*dims) if dims and dims != (None,) else dim
    axes = range(x.ndim) if chosen is None else to_axes(chosen, x.ndim)
    return reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


@op
def unsqueeze(x: Value, dim: int) -> Value:
    axis = to_axis(dim, x.ndim + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@op
def permute(x: Value, *dims: int | Sequence[int]) -> Value:
    order = to_axes(listed(*dims), x.ndim)
    return x if order == tuple(range(x.ndim)) else x.builder.emit(Permute(order), x)


@op
def transpose(x: Value, dim0: int, dim1: int) -> Value:
    a, b = to_axis(dim0, x.ndim), to_axis(dim1, x.ndim)
    return permute(x, [b if axis == a else a if axis == b else axis for axis in range(x.ndim)])


@op
def t(x: Value) -> Value:
    require(x.ndim <= 2, f"t takes at most two axes, and {x} has more")
    return transpose(x, 0, -1)


@op
def movedim(x: Value, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    old, new = to_axes(source, x.ndim), to_axes(destination, x.ndim)
    require(len(old) == len(new), f"cannot move the axes {source} to {destination}")
    moved, others = dict(zip(new, old)), (axis for axis in range(x.ndim) if axis not in old)
    return permute(x, [moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])


@op
def expand(x: Value, *size: Dim | Sequence[Dim]) -> Value:
    sizes = to_sizes(*size)
    require(len(sizes) >= x.ndim, f"cannot expand {list(x.shape)} to {list(sizes)}")
    kept = (-1,) * (len(sizes) - x.ndim) + x.shape
    return broadcast_to(x, tuple(old if new == -1 else new for old, new in zip(kept, sizes)))


@op
def expand_as(x: Value, other: Value) -> Value:
    return broadcast_to(x, other.shape)


@op
def repeat(x: Value, *repeats: Dim | Sequence[Dim]) -> Value:
    counts = to_sizes(*repeats)
    valid = len(counts) >= x.ndim and not any(below(count, 0) for count in counts)
    require(valid, f"cannot repeat {list(x.shape)} by {list(counts)}")
    added = len(counts) - x.ndim
    shape = tuple(count * size for count, size in zip(counts, (1,) * added + x.shape))
    return remap(x, shape, lambda index: [i % size for i, size in zip(index[added:], x.shape)])


@op
def tile(x: Value, *dims: Dim | Sequence[Dim]) -> Value:
    counts = to_sizes(*dims)
    return repeat(x, (1,) * (x.ndim - len(counts)) + counts)


@op
def repeat_interleave(
    x: Value, repeats: Dim | Value, dim: int | None = None, *, output_size: Dim | None = None
) -> Value:
    x, axis = (flatten(x), 0) if dim is None else (x, own_axis(x, dim))
    if isinstance(repeats, Value):
        require(repeats.ndim <= 1, f"expected a count for each slice, got {repeats.node.type}")
        return x.index_select(axis, repeated_positions(repeats.expand((x.shape[axis],)), output_size))
    require(not below(to_sizes([repeats])[0], 0), "repeats cannot be negative")
    shape = replaced(x.shape, axis, x.shape[axis] * repeats)
    return remap(x, shape, lambda index: replaced(index, axis, index[axis] // repeats))


@op
def flip(x: Value, *dims: int | Sequence[int]) -> Value:
    for axis in to_axes(listed(*dims), x.ndim):
        if x.ndim and x.shape[axis] not in (0, 1):
            x = x.builder.emit(Slice(axis, x.shape[axis] - 1, x.shape[axis], -1), x)
    return x


@op
def fliplr(x: Value) -> Value:
    return flip(x, 1)


@op
def flipud(x: Value) -> Value:
    return flip(x, own_axis(x, 0))


@op
def rot90(x: Value, k: int = 1, dims: Sequence[int] = (0, 1)) -> Value:
    axes = to_axes(dims, x.ndim)
    require(len(axes) == 2, "a rotation needs two axes")
    turned = flip(x, [(), axes[1:], axes, axes[:1]][k % 4])
    return transpose(turned, *axes) if k % 2 else turned


@op
def roll(x: Value, shifts: Dim | Sequence[Dim], dims: int | Sequence[int] | None = None) -> Value:
    if dims is None or not listed(dims):
        return reshape(roll(flatten(x), shifts, 0), x.shape)
    amounts, axes = to_sizes(shifts), [own_axis(x, dim) for dim in listed(dims)]
    require(len(amounts) == len(axes), f"the shifts {shifts} do not match the axes {dims}")
    totals = [sum(amount for amount, at in zip(amounts, axes) if at == axis) for axis in range(x.ndim)]
    return remap(x, x.shape, lambda index: [(i - by) % size for i, by, size in zip(index, totals, x.shape)])


@op
def unfold(x: Value, dimension: int, size: Dim, step: Dim) -> Value:
    """Sliding windows along one axis, as `Tensor.unfold` makes them."""
    axis, length = to_axis(dimension, x.ndim), x.shape[dimension] if x.ndim else 1
    to_sizes(size, step)
    valid = below(0, step) and not below(length, size)
    require(valid, f"cannot take windows of {size} in steps of {step} from a size of {length}")
    if not x.ndim:
        return remap(x, (size,), lambda index: ())
    shape = (*replaced(x.shape, axis, (length - size) // step + 1), size)
    return remap(x, shape, lambda index: replaced(index[:-1], axis, index[axis] * step + index[-1]))


@op
def diagonal(x: Value, offset: Dim = 0, dim1: int = 0, dim2: int = 1) -> Value:
    rows, columns = to_axes((dim1, dim2), x.ndim)
    top, left = maximum(-offset, 0), maximum(offset, 0)
    others = [axis for axis in range(x.ndim) if axis not in (rows, columns)]
    length = maximum(minimum(x.shape[rows] - top, x.shape[columns] - left), 0)

    def source(index: Index) -> list[Dim]:
        positions = dict(zip(others, index)) | {rows: index[-1] + top, columns: index[-1] + left}
        return [positions[axis] for axis in range(x.ndim)]

    return remap(x, (*(x.shape[axis] for axis in others), length), source)


def _regrouped(x: Value, split: Index, order: Sequence[int], joined: Index) -> Value:
    """Splits the last three axes, reorders the parts, and joins them again."""
    batch = x.shape[:-3]
    parts = permute(
        reshape(x, (*batch, *split)), [*range(len(batch)), *(len(batch) + axis for axis in order)]
    )
    return reshape(parts, (*batch, *joined))


def _divides(factor: int, *sizes: Dim) -> bool:
    return type(factor) is int and factor > 0 and not any(below(0, size % factor) for size in sizes)


@op
def pixel_shuffle(x: Value, upscale_factor: int) -> Value:
    r = upscale_factor
    require(x.ndim >= 3 and _divides(r) and _divides(r * r, x.shape[-3]), f"cannot shuffle {x} by {r}")
    channels, height, width = x.shape[-3] // (r * r), *x.shape[-2:]
    return _regrouped(x, (channels, r, r, height, width), (0, 3, 1, 4, 2), (channels, height * r, width * r))


@op
def pixel_unshuffle(x: Value, downscale_factor: int) -> Value:
    r = downscale_factor
    require(x.ndim >= 3 and _divides(r, *x.shape[-2:]), f"cannot unshuffle {x} by {r}")
    channels, height, width = x.shape[-3], x.shape[-2] // r, x.shape[-1] // r
    return _regrouped(x, (channels, height, r, width, r), (0, 2, 4, 1, 3), (channels * r * r, height, width))


@op
def channel_shuffle(x: Value, groups: int) -> Value:
    require(x.ndim >= 3 and _divides(groups, x.shape[1]), f"cannot shuffle {x} in {groups} groups")
    return flatten(transpose(unflatten(x, 1, (groups, x.shape[1] // groups)), 1, 2), 1, 2)


alias(contiguous, "clone", "detach")
alias(reshape, "view")
alias(reshape_as, "view_as")
alias(transpose, "swapaxes", "swapdims")
alias(movedim, "moveaxis")
alias(expand, "broadcast_to")
