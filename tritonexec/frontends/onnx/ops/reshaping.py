"""Ops that regroup, reorder, repeat, cut and pad."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from tritonexec.builder import OPS, Value
from tritonexec.builder.indexing import wrapped
from tritonexec.builder.measuring import measure
from tritonexec.builder.shapes import remap
from tritonexec.builder.slicing import TO_THE_END, slice_bounds, take_slice
from tritonexec.frontends.onnx.lowering import (
    Bound,
    OperatorCall,
    axes_of,
    axis_of,
    choice,
    lower_all,
    lowers,
)
from tritonexec.frontends.onnx.open_sizes import (
    broadcast_shape,
    decide,
    divided,
    measured,
    require_within,
    same,
    same_shape,
)
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.views import replaced
from tritonexec.ir.symbolic.algebra import below, ceil_div, maximum, minimum
from tritonexec.ir.symbolic.expr import Dim, Index, lower, upper
from tritonexec.ir.symbolic.indices import product


def as_shape(sizes: Sequence[Dim]) -> Index:
    for size in sizes:
        require_within(0, size, f"{list(sizes)} is not a shape: sizes cannot be negative")
    return tuple(sizes)


lower_all(
    {
        "Identity": lambda x: x,
        "Transpose": lambda x, *, perm=None: x.T if perm is None else x.permute(tuple(perm)),
    }
)


@lowers("Reshape")
def reshape(x: Value, shape: list[Dim], *, allowzero: int = 0) -> Value:
    problem = f"cannot reshape {list(x.shape)} to {shape}"
    if not allowzero:
        require(0 not in shape[x.ndim :], problem)
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    known = product(as_shape([size for size in shape if size != -1]))
    if -1 in shape:
        require(shape.count(-1) == 1, problem)
        shape[shape.index(-1)] = divided(x.numel(), known, problem)
    elif not measured(x.numel(), known):  # Else a run checks it.
        same(x.numel(), known, f"{problem}: the counts of elements")
    return x.reshape(tuple(shape))


@lowers("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


@lowers("Squeeze")
def squeeze(x: Value, axes: list[int] | None = None) -> Value:
    if not axes:
        axes = [axis for axis, n in enumerate(x.shape) if decide(n == 1, not lower(n) <= 1 <= upper(n))]
    dropped = axes_of(axes, x.ndim)
    for axis in dropped:
        same(x.shape[axis], 1, f"to squeeze axis {axis}, sizes")
    return x.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


@lowers("Unsqueeze")
def unsqueeze(x: Value, axes: list[int]) -> Value:
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    added = axes_of(axes, rank)
    return x.reshape(tuple(1 if axis in added else next(sizes) for axis in range(rank)))


@lowers("Expand")
def expand(x: Value, shape: list[Dim]) -> Value:
    return x.expand(broadcast_shape(x.shape, as_shape(shape)))


@lowers("Tile")
def tile(x: Value, repeats: list[Dim]) -> Value:
    require(len(repeats) == x.ndim, f"expected a count for each axis of {x.node.type}, got {repeats}")
    return x.repeat(as_shape(repeats))


@lowers("Concat")
def concat(*parts: Value, axis: int) -> Value:
    axis = axis_of(axis, parts[0].ndim)
    # Exporters join an empty cache to new keys without matching its other sizes.
    parts = tuple(each for each in parts if each.shape[axis : axis + 1] != (0,) != each.shape) or parts[:1]
    for each in parts[1:]:
        same_shape(replaced(parts[0].shape, axis, 0), replaced(each.shape, axis, 0))
    return parts[0].builder.cat(parts, axis)


@lowers("Split")
def split(
    call: OperatorCall,
    x: Value,
    split: list[Dim] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> tuple[Value, ...]:
    axis, count = axis_of(axis, x.ndim), len(call.outputs)
    size = x.shape[axis]
    require(num_outputs in (None, count), f"it has {count} outputs, and num_outputs is {num_outputs}")
    if not split:
        uneven = f"a size of {size} does not split into {count} equal parts"
        most = ceil_div(size, count) if call.opset >= 18 else divided(size, count, uneven)
        split = [most] * (count - 1) + [size - most * (count - 1)]
    require(len(split) == count, f"it has {count} outputs, and {len(split)} sizes")
    return pieces(x, split, axis)


def pieces(x: Value, sizes: Sequence[Dim], axis: int) -> tuple[Value, ...]:
    same(sum(as_shape(sizes)), x.shape[axis], "the sum of the parts and the size of the axis")
    return tuple(take_slice(x, axis, start, size) for start, size in zip(accumulate([0, *sizes]), sizes))


@lowers("Slice")
def take_slices(
    x: Value,
    starts: list[Bound],
    ends: list[Bound],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Value:
    axes, steps = axes_of(axes or range(len(starts)), x.ndim), steps or [1] * len(starts)
    require(
        len(starts) == len(ends) == len(axes) == len(steps),
        "its starts, ends, axes and steps differ in count",
    )
    for axis, start, end, step in zip(axes, starts, ends, steps):
        if isinstance(start, Value) or isinstance(end, Value):
            x = _computed_slice(x, axis, start, end, step)
        else:
            x = take_slice(x, axis, *_bounds(x.shape[axis], start, end, step), step)
    return x


def _computed_slice(x: Value, axis: int, start: Bound, end: Bound, step: int) -> Value:
    """Only its length is measured. The bounds stay on the device, where they may be negative."""
    require(step, "a step cannot be 0")
    g, size, backwards = x.builder, x.shape[axis], step < 0
    first, last = (wrapped(g.full((), each, torch.int64), size) for each in (start, end))
    first, last = (
        first.clamp(min=0).clamp(max=size - backwards),
        last.clamp(min=-backwards).clamp(max=size - backwards),
    )
    length = measure((-((first - last) // step)).clamp(min=0), bound=ceil_div(size, abs(step)))
    if step > 0 and not isinstance(start, Value) and start == 0:
        return take_slice(x, axis, 0, length, step)
    return x.index_select(axis, first + g.arange(length) * step)


def _bounds(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """The first position and the length. Needless clamps would keep equal lengths from comparing equal."""
    if step < 0 and upper(start) < 0:
        start = maximum(start, -maximum(size, 1))  # Python would start before the axis, and take nothing.
    if step <= 0 or any(lower(each) < 0 <= upper(each) for each in (start, end)):
        return slice_bounds(size, start, end, step)
    stop = size if lower(end) >= TO_THE_END else end + size if upper(end) < 0 else minimum(end, size)
    if upper(start) >= 0:
        return minimum(start, size), ceil_div(maximum(stop - start, 0), step)
    first = maximum(start + size, 0)
    return first, ceil_div(minimum(-start, size) if stop == size else maximum(stop - first, 0), step)


def _reflect(position: Dim, size: Dim, reach: Dim) -> Dim:
    period = 2 * (size - 1)
    position = maximum(position, -position) if below(reach, size) else position % maximum(period, 1)
    return minimum(position, period - position)


_EDGES: dict[str, Callable[[Dim, Dim, Dim], Dim]] = {
    "reflect": _reflect,
    "edge": lambda position, size, reach: minimum(maximum(position, 0), size - 1),
    "wrap": lambda position, size, reach: position % size,
}


@lowers("Pad")
def pad(
    x: Value,
    pads: list[Dim],
    value: Value | float | None = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Value:
    choice("mode", mode, ("constant", *_EDGES))
    axes = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    require(len(pads) == 2 * len(axes), f"expected two pads for each of {len(axes)} axes, got {pads}")
    amounts = dict(zip(axes, zip(pads, pads[len(axes) :])))
    margins = [tuple(maximum(each, 0) for each in amounts.get(axis, (0, 0))) for axis in range(x.ndim)]

    def cropped(x: Value) -> Value:
        for axis, sides in amounts.items():
            before, after = (maximum(-each, 0) for each in sides)
            (length,) = as_shape([x.shape[axis] - before - after])
            x = take_slice(x, axis, before, length)
        return x

    if mode == "constant":
        fill = None if isinstance(value, Value) and value.numel() == 0 else value
        return cropped(x.pad([amount for margin in reversed(margins) for amount in margin], value=fill))
    x = cropped(x)
    for size, margin in zip(x.shape, margins):
        require_within(int(margin != (0, 0)), size, f"{x.node.type} has no edge to pad with")

    def source(index: Index) -> list[Dim]:
        return [
            i if before == after == 0 else _EDGES[mode](i - before, size, maximum(before, after))
            for i, size, (before, after) in zip(index, x.shape, margins)
        ]

    return remap(x, tuple(size + sum(margin) for size, margin in zip(x.shape, margins)), source)


@lowers("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    diagonal = 0 if k is None else k.reshape(())
    return OPS["triu" if upper else "tril"](x, diagonal)


@lowers("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    depth = divided(channels, blocksize**2, f"{channels} channels do not make blocks of {blocksize}")
    if choice("mode", mode, ("DCR", "CRD")) == "DCR":
        x = x.reshape(batch, blocksize**2, depth, height, width).transpose(1, 2).flatten(1, 2)
    return x.pixel_shuffle(blocksize)


@lowers("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, *plane = x.shape
    height, width = (
        divided(size, blocksize, f"{plane} does not make blocks of {blocksize}") for size in plane
    )
    blocks = x.reshape(batch, channels, height, blocksize, width, blocksize)
    order = (0, 3, 5, 1, 2, 4) if choice("mode", mode, ("DCR", "CRD")) == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.permute(order).flatten(1, 3)
