"""Ops that take no tensor: fills and ranges."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tritonexec.builder.arguments import to_sizes
from tritonexec.builder.core import GraphBuilder, Value, op
from tritonexec.builder.promotion import Operand, Scalar, cast, lift, result_type
from tritonexec.errors import UnsupportedError
from tritonexec.ir.primitives import Iota
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import ceil_div, maximum
from tritonexec.ir.symbolic.expr import Dim, Expr


@op
def full(
    g: GraphBuilder, size: Sequence[Dim], fill_value: Operand, dtype: torch.dtype | None = None
) -> Value:
    return lift(g, fill_value, dtype or result_type(fill_value), to_sizes(size))


@op
def zeros(g: GraphBuilder, *size: Dim | Sequence[Dim], dtype: torch.dtype | None = None) -> Value:
    return full(g, to_sizes(*size), 0.0, dtype)


@op
def ones(g: GraphBuilder, *size: Dim | Sequence[Dim], dtype: torch.dtype | None = None) -> Value:
    return full(g, to_sizes(*size), 1.0, dtype)


@op
def full_like(x: Value, fill_value: Operand, dtype: torch.dtype | None = None) -> Value:
    return full(x.builder, x.shape, fill_value, dtype or x.dtype)


@op
def zeros_like(x: Value, dtype: torch.dtype | None = None) -> Value:
    return full_like(x, 0, dtype)


@op
def ones_like(x: Value, dtype: torch.dtype | None = None) -> Value:
    return full_like(x, 1, dtype)


@op
def arange(
    g: GraphBuilder,
    start: Scalar,
    end: Scalar | None = None,
    step: Scalar = 1,
    dtype: torch.dtype | None = None,
) -> Value:
    start, end = (0, start) if end is None else (start, end)
    natural = result_type(start, end, step, 0)
    require(step != 0, "the step cannot be 0")
    result = g.emit(Iota(_count(start, end, step)))
    if natural.is_floating_point:
        result = cast(result, torch.float64)
    result = result if step == 1 else result * step
    return cast(result if start == 0 else result + start, dtype or natural)


def _count(start: Scalar, end: Scalar, step: Scalar) -> Dim:
    if not any(isinstance(each, Expr) for each in (start, end, step)):
        numbers: list[float] = [start, end, step]  # type: ignore[list-item]
        first, last, stride = numbers
        valid = all(map(math.isfinite, numbers)) and (last - first) * stride >= 0
        require(valid, f"steps of {step} do not lead from {start} to {end}")
        if any(isinstance(each, float) for each in numbers):
            return math.ceil((last - first) / stride)
    if any(isinstance(each, float) and not each.is_integer() for each in (start, end, step)):
        raise UnsupportedError("a range with a symbolic size needs whole numbers")
    begin, stop, by = (each if isinstance(each, Expr) else int(each) for each in (start, end, step))
    backwards = (by.hi if isinstance(by, Expr) else by) < 0
    return maximum(ceil_div(begin - stop, -by) if backwards else ceil_div(stop - begin, by), 0)


@op
def linspace(
    g: GraphBuilder, start: float, end: float, steps: Dim, dtype: torch.dtype | None = None
) -> Value:
    if dtype is not None and not dtype.is_floating_point:  # Torch drops the fractions of the ends first.
        start, end = (full(g, (), each, torch.int64) for each in (start, end))  # type: ignore[assignment]
    position = arange(g, steps, dtype=torch.float64)
    stride = full(g, (), end - start, torch.float64) / maximum(steps - 1, 1)
    # The second half counts back from the end, which is then exact.
    rising, falling = position * stride + start, end - (steps - 1 - position) * stride
    return cast(rising.where(position < maximum(steps // 2, 1), falling), dtype or torch.float32)


@op
def eye(g: GraphBuilder, n: Dim, m: Dim | None = None, dtype: torch.dtype | None = None) -> Value:
    rows, columns = to_sizes(n, n if m is None else m)
    return cast(arange(g, rows).unsqueeze(1) == arange(g, columns), dtype or torch.float32)
