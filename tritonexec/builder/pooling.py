"""Max and average pooling, as reductions over sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tritonexec.builder.core import Value
from tritonexec.builder.operands import number, widened
from tritonexec.builder.windows import (
    Pads,
    Sizes,
    Window,
    batched,
    batched_like,
    per_axis,
    register_for_rank,
    slide,
    symmetric,
    unfold,
)
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.reductions import identity
from tritonexec.ir.symbolic.algebra import below, ceil_div, minimum
from tritonexec.ir.symbolic.expr import Dim
from tritonexec.ir.symbolic.indices import product

Pooled = Value | tuple[Value, Value]


@dataclass(frozen=True)
class _AdaptiveWindow(Window):
    """Windows of unequal sizes that cover `length` elements. A short one repeats its last element."""

    length: Dim = 0

    def bounds(self, window: Any) -> tuple[Any, Any]:
        """Where a window starts and ends, for an index or for a tensor of them."""
        return window * self.length // self.count, ceil_div((window + 1) * self.length, self.count)

    def position(self, window: Dim, tap: Dim) -> Dim:
        start, end = self.bounds(window)
        return minimum(start + tap, end - 1)


def pool_max(
    x: Value,
    kernel: Sequence[Dim],
    stride: Sizes,
    pads: Pads,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Pooled:
    """Pools `[batch, channels, *spatial]`. An index is a row-major position within one channel's plane."""
    return _largest(x, slide(x, kernel, stride, pads, dilation, ceil_mode), return_indices)


def pool_average(
    x: Value,
    kernel: Sequence[Dim],
    stride: Sizes,
    pads: Pads,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value:
    """Pools `[batch, channels, *spatial]`. With `divisor=1` it sums."""
    require(divisor != 0, "the divisor cannot be 0")
    windows = slide(x, kernel, stride, pads, dilation, ceil_mode)
    counts = [_taps_within(x, axis, each, count_include_pad) for axis, each in enumerate(windows)]
    return _average(x, unfold(widened(x), windows), [divisor] if divisor else counts)


def _tap_axes(x: Value) -> list[int]:
    return list(range(x.ndim - 1, 2 * x.ndim - 3))


def _along(x: Value, length: Dim, axis: int, rank: int) -> Value:
    """0, 1, 2, ... along one axis of a tensor of the given rank."""
    return x.builder.arange(length).reshape((length,) + (1,) * (rank - axis - 1))


def _largest(x: Value, windows: Sequence[Window], return_indices: bool) -> Pooled:
    taps, axes = unfold(x, windows, identity("max", x.dtype)), _tap_axes(x)
    best = taps.amax(axes)
    if not return_indices:
        return best.movedim(-1, 1)
    # torch picks the last NaN, or else the first maximum. Inverting the positions of NaNs makes them
    # negative and reverses their order, so one minimum finds either.
    where, nowhere = x.builder.where, identity("min", torch.int64)
    plane = x.builder.arange(product(x.shape[2:])).reshape((1, 1, *x.shape[2:]))
    positions = unfold(plane, windows, nowhere)
    ranks = where(taps == taps.amax(axes, keepdim=True), positions, nowhere)
    winner = where(taps.isnan(), ~positions, ranks).amin(axes)
    return best.movedim(-1, 1), where(winner < 0, ~winner, winner).movedim(-1, 1)


def _taps_within(x: Value, axis: int, window: Window, include_pad: bool) -> Value | Dim:
    """For each window along a spatial axis, how many of its taps count towards an average."""
    if not window.overhang and (include_pad or window.before == window.after == 0):
        return window.size
    length = x.shape[axis + 2]
    low, high = (-window.before, length + window.after) if include_pad else (0, length)
    start = _along(x, window.count, axis + 1, x.ndim) * window.stride - window.before

    def taps_below(bound: Dim) -> Value:
        return ((bound + window.dilation - 1 - start) // window.dilation).clamp(0, window.size)

    return taps_below(high) - taps_below(low)


def _average(x: Value, taps: Value, counts: Sequence[Value | Dim]) -> Value:
    total = taps.sum(_tap_axes(x))
    divisor = number(total, product([each for each in counts if not isinstance(each, Value)]))
    for each in counts:
        if isinstance(each, Value):
            divisor = divisor * each.to(total.dtype)
    rounding = None if x.dtype.is_floating_point else "trunc"
    return total.div(divisor, rounding_mode=rounding).to(x.dtype).movedim(-1, 1)


def _adaptive_windows(x: Value, output_size: Dim | Sequence[Dim | None]) -> list[Window]:
    lengths = x.shape[2:]
    require(0 not in lengths, f"{list(x.shape)} has nothing to pool")
    if isinstance(output_size, Sequence) and len(output_size) == len(lengths):
        output_size = [length if size is None else size for size, length in zip(output_size, lengths)]
    windows: list[Window] = []
    for length, count in zip(lengths, per_axis(output_size, len(lengths), "output size", least=0)):
        if count == 0 or length % count == 0:
            size = length // count if count != 0 else 1
            windows.append(Window(count, size, stride=size))
        else:
            windows.append(_AdaptiveWindow(count, ceil_div(length - 1, count) + 1, length=length))
    return windows


def pool_adaptive_average(x: Value, output_size: Dim | Sequence[Dim | None]) -> Value:
    windows = _adaptive_windows(x, output_size)
    taps = unfold(widened(x), windows)
    counts: list[Value | Dim] = []
    for axis, window in enumerate(windows):
        if isinstance(window, _AdaptiveWindow):
            start, end = window.bounds(_along(x, window.count, axis + 1, x.ndim))
            counts.append(end - start)
            limit = (end - start).reshape(start.shape + (1,) * len(windows))
            is_own = _along(x, window.size, _tap_axes(x)[axis], taps.ndim) < limit
            taps = x.builder.where(is_own, taps, 0)
        else:
            counts.append(window.size)
    return _average(x, taps, counts)


def _register(rank: int) -> None:
    """Adds `max_pool1d`, `avg_pool1d` and their adaptive forms, and likewise for another rank."""

    def geometry(kernel_size: Sizes, stride: Sizes | None, padding: Sizes) -> tuple[Any, Sizes, Pads]:
        kernel, pads = per_axis(kernel_size, rank, "kernel size"), symmetric(padding, rank)
        fits = not any(below(size // 2, amount) for size, (amount, _) in zip(kernel, pads))
        require(fits, "the padding is more than half of the kernel")
        return kernel, kernel if stride in (None, (), []) else stride, pads  # type: ignore[return-value]

    def restored(result: Pooled, x: Value) -> Pooled:
        if isinstance(result, Value):
            return batched_like(result, x)
        return batched_like(result[0], x), batched_like(result[1], x)

    def max_pool(
        x: Value,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Pooled:
        shape = geometry(kernel_size, stride, padding)
        return restored(pool_max(batched(x, rank), *shape, dilation, ceil_mode, return_indices), x)

    def avg_pool(
        x: Value,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        shape = geometry(kernel_size, stride, padding)
        result = pool_average(batched(x, rank), *shape, 1, ceil_mode, count_include_pad, divisor_override)
        return batched_like(result, x)

    def adaptive_max_pool(
        x: Value, output_size: Dim | Sequence[Dim | None], return_indices: bool = False
    ) -> Pooled:
        planes = batched(x, rank)
        return restored(_largest(planes, _adaptive_windows(planes, output_size), return_indices), x)

    def adaptive_avg_pool(x: Value, output_size: Dim | Sequence[Dim | None]) -> Value:
        return batched_like(pool_adaptive_average(batched(x, rank), output_size), x)

    register_for_rank(rank, max_pool, avg_pool, adaptive_max_pool, adaptive_avg_pool)


for _rank in (1, 2, 3):
    _register(_rank)
