"""Linear quantisation, and products of quantised tensors, which accumulate exactly in int32."""

from __future__ import annotations

from typing import Any

import torch

from tritonexec.builder import Value
from tritonexec.builder.operands import widened
from tritonexec.frontends.onnx.lowering import along, axis_of, compatible, lowers
from tritonexec.frontends.onnx.narrow import cast, element_type, limits, typed
from tritonexec.frontends.onnx.open_sizes import require_within, same
from tritonexec.frontends.onnx.ops.linalg import matmul
from tritonexec.frontends.onnx.ops.windows import conv
from tritonexec.frontends.onnx.tensors import dtype_of
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.types import FLOAT8, INT4


def _aligned(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Shapes a scale or zero point, be it per tensor, per axis or per block, to broadcast with `x`."""
    if parameter.numel() == 1 and not block_size:
        return parameter.reshape(())
    axis = axis_of(axis, x.ndim)
    if not block_size:
        same(parameter.numel(), x.shape[axis], "the counts of scales and of slices")
        return along(parameter.flatten(), axis, x.ndim)
    require(parameter.ndim == x.ndim, "a scale or zero point for each block must have the rank of the data")
    require_within(x.shape[axis], parameter.shape[axis] * block_size, "its blocks do not cover the axis")
    return compatible(parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis]), x)[0]


def _centred(x: Value, zero_point: Value | None) -> Value:
    x = x.to(torch.float32 if x.dtype in FLOAT8 else torch.int32)
    return x if zero_point is None else x - compatible(zero_point.to(x.dtype), x)[0]


def _saturated(steps: Value, zero_point: Value | None, dtype: torch.dtype) -> Value:
    whole = widened(steps).round()
    whole = whole if zero_point is None else whole + zero_point.to(whole.dtype)
    return typed(whole.clamp(*limits(dtype)).to(INT4.get(dtype, dtype)), dtype)


@lowers("QuantizeLinear")
def quantise(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = (
        dtype_of(output_dtype)
        if output_dtype
        else torch.uint8
        if zero_point is None
        else element_type(zero_point)
    )
    real = (
        dtype_of(precision) if precision else scale.dtype if scale.dtype.is_floating_point else torch.float64
    )
    steps = x.to(real) / _aligned(scale.to(real), x, axis, block_size)
    zero = None if zero_point is None else _aligned(zero_point, x, axis, block_size)
    if dtype in FLOAT8:
        return cast(steps if zero is None else steps + zero.to(real), dtype, saturate)
    return _saturated(steps, zero, dtype)


@lowers("DequantizeLinear")
def dequantise(
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    factor = widened(_aligned(scale, x, axis, block_size))
    steps = _centred(x, None if zero_point is None else _aligned(zero_point, x, axis, block_size))
    return (steps.to(factor.dtype) * factor).to(dtype_of(output_dtype) if output_dtype else scale.dtype)


@lowers("DynamicQuantizeLinear")
def quantise_to_range(x: Value) -> tuple[Value, Value, Value]:
    low, high = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = ((high - low) / 255).where(high != low, 1)
    zero_point = _saturated(-low / scale, None, torch.uint8)
    return _saturated(x / scale, zero_point, torch.uint8), scale, zero_point


def _per_row(parameter: Value) -> Value:
    return parameter.unsqueeze(1) if parameter.ndim == 1 and parameter.numel() != 1 else parameter


@lowers("MatMulInteger")
def integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return matmul(_centred(a, None if a_zero is None else _per_row(a_zero)), _centred(b, b_zero))


@lowers("QLinearMatMul")
def quantised_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    factor = widened(_per_row(a_scale)) * widened(b_scale) / widened(_per_row(scale))
    return _saturated(
        integer_matmul(a, b, a_zero, b_zero).to(factor.dtype) * factor, _per_row(zero), zero.dtype
    )


@lowers("ConvInteger")
def integer_conv(
    x: Value,
    weight: Value,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    **geometry: Any,
) -> Value:
    weight = _centred(weight, None if weight_zero is None else _aligned(weight_zero, weight, 0))
    return conv(_centred(x, x_zero), weight, **geometry)


@lowers("QLinearConv")
def quantised_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weight: Value,
    weight_scale: Value,
    weight_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    **geometry: Any,
) -> Value:
    total = integer_conv(x, weight, x_zero, weight_zero, **geometry)
    total = total if bias is None else total + _aligned(bias, total, 1)
    factor = x_scale * _aligned(weight_scale, total, 1) / scale
    return _saturated(total.to(factor.dtype) * factor, zero, zero.dtype)
