"""Resizing, in all of ONNX's ways to place the results among the input's elements."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch

from tritonexec.builder import GraphBuilder, Value
from tritonexec.builder.resize import Filter, sample, sample_antialiased, sample_nearest
from tritonexec.frontends.onnx.lowering import OperatorCall, along, axes_of, choice, lowers
from tritonexec.frontends.onnx.open_sizes import exact, require_within
from tritonexec.frontends.onnx.ops.reshaping import as_shape
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import exact_div
from tritonexec.ir.symbolic.expr import Dim

_LARGEST_DENOMINATOR = 1 << 8  # A scale such as 0.5 keeps an open size open; 0.3 needs its value.
_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class _Axis:
    g: GraphBuilder
    old: Dim
    new: Dim
    factor: float | None = None  # Where given, it sets the coordinates in place of the sizes' ratio.
    region: tuple[float, float] = (0.0, 1.0)

    def number(self, value: Dim | float) -> Value:
        return self.g.full((), value, torch.float64)

    @property
    def scale(self) -> Value:
        return self.number(self.factor) if self.factor else self.number(self.new) / self.old

    @property
    def index(self) -> Value:
        return self.g.arange(self.new, dtype=torch.float64)

    def unless_single(self, coordinates: Value, single: Value | float) -> Value:
        return coordinates.where(self.number(self.new) > 1, single)

    @property
    def repeats(self) -> int | None:
        times = exact_div(self.new, self.old)
        whole = isinstance(times, int) and times > 0 and self.factor in (None, times)
        return times if whole and self.region == (0, 1) else None  # type: ignore[return-value]


def _half_pixel(a: _Axis) -> Value:
    return (a.index + 0.5) / a.scale - 0.5


def _crop(a: _Axis) -> Value:
    (start, end), last = a.region, a.number(a.old - 1)
    spread = a.index * (end - start) * last / (a.new - 1) + last * start
    return a.unless_single(spread, last * (0.5 * (start + end)))


_COORDINATES: dict[str, Callable[[_Axis], Value]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda a: (a.old - a.new / a.scale) / 2 + _half_pixel(a),
    "pytorch_half_pixel": lambda a: a.unless_single(_half_pixel(a), 0),
    "align_corners": lambda a: a.unless_single(a.index * (a.old - 1) / (a.new - 1), 0),
    "asymmetric": lambda a: a.index / a.scale,
    "tf_half_pixel_for_nn": lambda a: (a.index + 0.5) / a.scale,
    _CROP: _crop,
}
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda at: (at - 0.5).ceil(),
    "round_prefer_ceil": lambda at: (at + 0.5).floor(),
    "floor": lambda at: at.floor(),
    "ceil": lambda at: at.ceil(),
}


def _only_repeats(placement: str, rounding: str) -> bool:
    """Whether upscaling by a whole factor k reads element `i // k`, and so is a view."""
    if "round" in rounding:
        return placement in ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
    return rounding == "floor" and placement in ("asymmetric", "tf_half_pixel_for_nn")


def _scaled(size: Dim, factor: float) -> Dim:
    require(0 < factor < math.inf, f"{factor} is no scale")
    ratio = Fraction(factor)
    if ratio.denominator <= _LARGEST_DENOMINATOR:
        return size * ratio.numerator // ratio.denominator
    return math.floor(np.float32(exact(size)) * np.float32(factor))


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
    placement = choice("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    axes = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    require(bool(scales) != bool(sizes), "it needs either scales or sizes")
    require(
        len(scales or sizes or ()) == len(axes), f"it needs a scale or a size for each of {len(axes)} axes"
    )
    old = [x.shape[axis] for axis in axes]
    factors: list[float | None] = [*scales] if scales else [None] * len(axes)
    new = as_shape(sizes or list(map(_scaled, old, scales or ())))
    policy = choice(
        "keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller")
    )
    if sizes and policy != "stretch":
        factor = (min if policy == "not_larger" else max)(exact(b) / exact(a) for a, b in zip(old, new))
        factors, new = [factor] * len(axes), tuple(int(factor * exact(size) + 0.5) for size in old)
    regions = list(zip(roi, roi[len(axes) :])) if roi and placement == _CROP else [(0.0, 1.0)] * len(axes)
    plan = {axis: _Axis(call.g, old[i], new[i], factors[i], regions[i]) for i, axis in enumerate(axes)}
    filter = Filter(cubic_coeff_a if mode == "cubic" else None, bool(exclude_outside))
    result = _resample(x, plan, placement, mode, nearest_mode, filter, bool(antialias))
    for axis, each in plan.items():
        if each.region != (0, 1):
            at = along(_crop(each), axis, x.ndim)
            result = result.masked_fill((at < 0) | (at > each.old - 1), extrapolation_value)
    return result


@lowers("Upsample")
def upsample(x: Value, scales: list[float], *, mode: str = "nearest") -> Value:
    require(len(scales) == x.ndim, f"{scales} are no scales for {x.node.type}")
    mode = "linear" if mode == "bilinear" else mode
    for axis, (size, factor) in enumerate(zip(x.shape, scales)):
        plan = {axis: _Axis(x.builder, size, _scaled(size, factor), factor)}
        x = _resample(x, plan, "asymmetric", mode, "floor" if factor >= 1 else "ceil", Filter(), False)
    return x


def _resample(
    x: Value,
    plan: dict[int, _Axis],
    placement: str,
    mode: str,
    rounding: str,
    filter: Filter,
    antialias: bool,
) -> Value:
    plan = {axis: each for axis, each in plan.items() if each.repeats != 1}
    for each in plan.values():
        require_within(int(each.new != 0), each.old, "an empty axis cannot be resized")
    coordinates = {axis: _COORDINATES[placement](each) for axis, each in plan.items()}
    if choice("mode", mode, ("nearest", "linear", "cubic")) == "nearest":
        rounded = _ROUNDINGS[choice("nearest_mode", rounding, _ROUNDINGS)]
        for axis, each in plan.items():
            if each.repeats and _only_repeats(placement, rounding):
                x = x.repeat_interleave(each.repeats, axis)
                del coordinates[axis]
        return sample_nearest(x, {axis: rounded(at).to(torch.int64) for axis, at in coordinates.items()})
    result = x if x.dtype.is_floating_point else x.to(torch.float64)
    if antialias:
        for axis, each in plan.items():
            segment = 1 / each.factor if each.factor else exact(each.old) / max(exact(each.new), 1)
            result = sample_antialiased(result, axis, coordinates[axis], segment, filter)
    else:
        result = sample(result, coordinates, filter)
    if not x.dtype.is_floating_point:
        result = result.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return result.to(x.dtype)
