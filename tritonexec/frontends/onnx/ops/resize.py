"""Resize and Upsample.

Coordinates are computed in float32, and in onnxruntime's order of operations: where one falls on the boundary
between two elements, its last bit decides which is read.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch

from tritonexec.builder import GraphBuilder, Value
from tritonexec.builder.measuring import check, measure
from tritonexec.builder.resize import Filter, sample, sample_antialiased, sample_nearest
from tritonexec.frontends.onnx.lowering import OperatorCall, along, axes_of, choice, lowers
from tritonexec.frontends.onnx.open_sizes import exact, measured, require_within
from tritonexec.frontends.onnx.ops.reshaping import as_shape
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import below, exact_div
from tritonexec.ir.symbolic.expr import Dim

_LARGEST_DENOMINATOR = 1 << 8  # A scale such as 0.5 keeps an open size open; 0.3 needs its value.
_TIE = 1e-6  # onnxruntime takes a coordinate this close to halfway for a tie.
_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class _ResizedAxis:
    g: GraphBuilder
    old: Dim
    new: Dim
    factor: float | None = None  # Where given, it sets the coordinates in place of the sizes' ratio.
    region: tuple[float, float] = (0.0, 1.0)

    def number(self, value: Dim | float) -> Value:
        return self.g.full((), value, torch.float32)

    @property
    def scale(self) -> Value:
        return self.number(self.factor) if self.factor else self.number(self.new) / self.old

    @property
    def index(self) -> Value:
        return self.g.arange(self.new, dtype=torch.float32)

    def unless_single(self, coordinates: Value, single: Value | float) -> Value:
        return coordinates.where(self.number(self.new) > 1, single)

    @property
    def repeats(self) -> int | None:
        """The whole factor by which the axis grows. As in onnxruntime, a factor of 1 ignores the region."""
        times = exact_div(self.new, self.old)
        whole = isinstance(times, int) and times > 0 and self.factor in (None, times)
        return times if whole and (times == 1 or self.region == (0, 1)) else None  # type: ignore[return-value]


def _half_pixel(a: _ResizedAxis) -> Value:
    return (a.index + 0.5) / a.scale - 0.5


def _half_pixel_symmetric(a: _ResizedAxis) -> Value:
    offset = a.number(a.old) / 2 * (1 - a.number(a.new) / (a.scale * a.old))
    return (offset.double() + (a.index.double() + 0.5) / a.scale.double() - 0.5).float()


def _crop(a: _ResizedAxis) -> Value:
    start, end, last = map(a.number, (*a.region, a.old - 1))
    spread = start * last + a.index * (end - start) * last / (a.new - 1)
    return a.unless_single(spread, 0.5 * (start + end) * last)


_COORDINATES: dict[str, Callable[[_ResizedAxis], Value]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": _half_pixel_symmetric,
    "pytorch_half_pixel": lambda a: a.unless_single(_half_pixel(a), 0),
    "align_corners": lambda a: a.unless_single(a.index * (a.old - 1) / (a.new - 1), 0),
    "asymmetric": lambda a: a.index / a.scale,
    "tf_half_pixel_for_nn": lambda a: (a.index + 0.5) / a.scale,
    _CROP: _crop,
}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda at: at.floor() + (at - at.floor() - 0.5 > _TIE),
    "round_prefer_ceil": lambda at: at.floor() + (at - at.floor() - 0.5 >= -_TIE),
    "floor": lambda at: at.floor(),
    "ceil": lambda at: at.ceil(),
}


def _only_repeats(transformation: str, rounding: str) -> bool:
    """Whether upscaling by a whole factor k reads element `i // k`, and so is a view."""
    if "round" in rounding:
        return transformation in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    return rounding == "floor" and transformation in ("asymmetric", "tf_half_pixel_for_nn")


def _scaled(g: GraphBuilder, size: Dim, factor: float) -> Dim:
    require(0 < factor < math.inf, f"{factor} is not a positive scale")
    ratio = Fraction(factor)
    if ratio.denominator <= _LARGEST_DENOMINATOR:
        return size * ratio.numerator // ratio.denominator
    if not measured(size):
        return math.floor(np.float32(exact(size)) * np.float32(factor))
    computed = (g.full((), size, torch.float32) * factor).floor().long()
    meant = ratio.limit_denominator(1 << 12)  # As 1/300, of a size that an earlier op multiplied by 300.
    if meant <= ratio and (whole := exact_div(size * meant.numerator, meant.denominator)) is not None:
        check(computed == whole, f"scaling {size} by {factor} does not give {whole}")
        return whole
    return measure(computed)


@lowers("Resize")
def resize(
    call: OperatorCall,
    x: Value,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[Dim] | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    if call.opset < 11:
        return upsample(x, roi or [], mode=mode)
    transformation = choice("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    axes = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    require(bool(scales) != bool(sizes), "it needs either scales or sizes")
    require(
        len(scales or sizes or ()) == len(axes), f"it needs a scale or a size for each of {len(axes)} axes"
    )
    old = [x.shape[axis] for axis in axes]
    factors: list[float | None] = [*scales] if scales else [None] * len(axes)
    new = as_shape(sizes or [_scaled(call.g, *each) for each in zip(old, scales or ())])
    policy = choice(
        "keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller")
    )
    if sizes and policy != "stretch":
        ratios = (np.float32(exact(b)) / np.float32(exact(a)) for a, b in zip(old, new))
        factor = (min if policy == "not_larger" else max)(ratios)
        factors = [float(factor)] * len(axes)
        new = tuple(int(float(factor * np.float32(exact(size))) + 0.5) for size in old)
    regions = (
        list(zip(roi, roi[len(axes) :])) if roi and transformation == _CROP else [(0.0, 1.0)] * len(axes)
    )
    resized = {
        axis: _ResizedAxis(call.g, old[i], new[i], factors[i], regions[i]) for i, axis in enumerate(axes)
    }
    filter = Filter(cubic_coeff_a if mode == "cubic" else None, bool(exclude_outside))
    roundings = dict.fromkeys(axes, nearest_mode)
    return _resample(
        x, resized, transformation, mode, roundings, filter, bool(antialias), extrapolation_value
    )


@lowers("Upsample")
def upsample(x: Value, scales: list[float], *, mode: str = "nearest") -> Value:
    require(len(scales) == x.ndim, f"expected a scale for each axis of {x.node.type}, got {scales}")
    mode = "linear" if mode == "bilinear" else mode
    resized = {
        axis: _ResizedAxis(x.builder, size, _scaled(x.builder, size, factor), factor)
        for axis, (size, factor) in enumerate(zip(x.shape, scales))
    }
    roundings = {axis: "floor" if factor >= 1 else "ceil" for axis, factor in enumerate(scales)}
    return _resample(x, resized, "asymmetric", mode, roundings, Filter())


def _coordinates(resized: dict[int, _ResizedAxis], transformation: str) -> dict[int, Value]:
    """onnxruntime copies a tensor whose shape does not change, whatever its scales are."""
    coordinates = {axis: _COORDINATES[transformation](each) for axis, each in resized.items()}
    if not resized or any(
        below(each.new, each.old) or below(each.old, each.new) for each in resized.values()
    ):
        return coordinates
    changed = functools.reduce(operator.or_, (a.number(a.new - a.old) != 0 for a in resized.values()))
    return {axis: at.where(changed, resized[axis].index) for axis, at in coordinates.items()}


def _resample(
    x: Value,
    resized: dict[int, _ResizedAxis],
    transformation: str,
    mode: str,
    roundings: dict[int, str],
    filter: Filter,
    antialias: bool = False,
    extrapolation_value: float = 0.0,
) -> Value:
    is_nearest = choice("mode", mode, ("nearest", "linear", "cubic")) == "nearest"
    resized = {axis: each for axis, each in resized.items() if each.repeats != 1}
    for each in resized.values():
        require_within(int(each.new != 0), each.old, "an empty axis cannot be resized")
    coordinates = _coordinates(resized, transformation)
    if is_nearest:
        positions = {}
        for axis, each in resized.items():
            rounding = choice("nearest_mode", roundings[axis], _ROUNDINGS)
            if each.repeats and _only_repeats(transformation, rounding):
                x = x.repeat_interleave(each.repeats, axis)
            else:
                positions[axis] = _ROUNDINGS[rounding](coordinates[axis]).to(torch.int64)
        result = sample_nearest(x, positions)
    else:
        result = _interpolate(x, resized, coordinates, filter, antialias)
    for axis, each in resized.items():
        if each.region != (0, 1):
            at = along(coordinates[axis], axis, x.ndim)
            result = result.masked_fill((at < 0) | (at > each.old - 1), extrapolation_value)
    return result


def _interpolate(
    x: Value, resized: dict[int, _ResizedAxis], coordinates: dict[int, Value], filter: Filter, antialias: bool
) -> Value:
    result = x if x.dtype.is_floating_point else x.to(torch.float64)
    if antialias:
        for axis, each in resized.items():
            stretch = 1 / each.factor if each.factor else exact(each.old) / max(exact(each.new), 1)
            if each.new != each.old:
                result = sample_antialiased(result, axis, coordinates[axis], stretch, filter)
    else:
        result = sample(result, coordinates, filter)
    if not x.dtype.is_floating_point:
        result = result.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return result.to(x.dtype)
