"""Constants, sizes, ranges, and other tensors that need no input data."""

from __future__ import annotations

import math

import torch

from tritonexec.builder import Value
from tritonexec.builder.measuring import check, measure
from tritonexec.builder.promotion import Scalar
from tritonexec.frontends.onnx.folding import literal, vector
from tritonexec.frontends.onnx.lowering import Number, OperatorCall, along, axis_of, lowers
from tritonexec.frontends.onnx.open_sizes import exact, is_negative, same_shape
from tritonexec.frontends.onnx.ops.reshaping import as_shape
from tritonexec.frontends.onnx.tensors import dtype_of
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import ceil_div, maximum
from tritonexec.ir.symbolic.expr import Dim, Expr
from tritonexec.ir.types import compute_dtype


@lowers("Constant")
def constant(
    call: OperatorCall,
    *,
    value: torch.Tensor | None = None,
    sparse_value: torch.Tensor | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    given = [each for each in (value, sparse_value) if each is not None]
    given += [torch.tensor(x, dtype=torch.float32) for x in (value_float, value_floats) if x is not None]
    given += [torch.tensor(x, dtype=torch.int64) for x in (value_int, value_ints) if x is not None]
    require(len(given) == 1, f"it needs one value, got {len(given)}")
    return literal(call.g, given[0])


@lowers("ConstantOfShape")
def filled(call: OperatorCall, shape: list[Dim], *, value: torch.Tensor | None = None) -> Value:
    value = torch.zeros((), dtype=torch.float32) if value is None else value
    return call.g.full(as_shape(shape), value.item(), value.dtype)


@lowers("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return vector(x.builder, x.shape[start:end])


@lowers("Size")
def size_of(x: Value) -> Value:
    return x.builder.full((), x.numel(), torch.int64)


@lowers("EyeLike")
def eye_like(x: Value, *, dtype: int = 0, k: int = 0) -> Value:
    rows, columns = map(x.builder.arange, x.shape)
    return (rows.unsqueeze(1) + k == columns).to(dtype_of(dtype) if dtype else x.dtype)


@lowers("Range")
def arange(call: OperatorCall, start: Number, limit: Number, delta: Number, *, stash_type: int = 1) -> Value:
    g, dtype = call.g, call.operands[0].dtype
    wide = compute_dtype(dtype) if dtype.is_floating_point else torch.int64
    if isinstance(delta, Value):
        check(delta != 0, "the step of a Range is 0")
    else:
        require(delta != 0, "its step cannot be 0")
    if isinstance(start, Value) or isinstance(limit, Value) or isinstance(delta, Value):
        length = measure(
            _computed_length(
                *(
                    g.full((), each, torch.float64 if dtype.is_floating_point else wide)
                    for each in (start, limit, delta)
                )
            )
        )
    else:
        length = _range_length(start, limit, delta)
    result = g.arange(length, dtype=wide)
    result = result * delta if isinstance(delta, Value) or delta != 1 else result
    return (result + start if isinstance(start, Value) or start != 0 else result).to(dtype)


def _computed_length(start: Value, limit: Value, delta: Value) -> Value:
    step = delta.where(delta != 0, 1)
    length = ((limit - start) / step).ceil() if step.dtype.is_floating_point else -((start - limit) // step)
    return length.clamp(min=0)


def _range_length(*bounds: Scalar) -> Dim:
    whole = [each if isinstance(each, Expr) else int(each) for each in bounds]
    start, limit, delta = whole
    if whole != list(bounds):
        first, last, step = (exact(each) if isinstance(each, Expr) else each for each in bounds)
        return max(math.ceil((last - first) / step), 0)
    return maximum(
        ceil_div(start - limit, -delta) if is_negative(delta) else ceil_div(limit - start, delta), 0
    )


@lowers("OneHot")
def one_hot(call: OperatorCall, indices: Value, depth: Dim, values: Value, *, axis: int = -1) -> Value:
    same_shape(values.shape, (2,))
    rank = indices.ndim + 1
    axis = axis_of(axis, rank)
    indices = indices.to(torch.int64).unsqueeze(axis)
    if call.opset >= 11:
        indices = (indices + depth).where(indices < 0, indices)
    return values[1].where(indices == along(call.g.arange(as_shape([depth])[0]), axis, rank), values[0])
