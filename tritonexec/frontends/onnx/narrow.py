"""ONNX's float8 and 4-bit types, and its rules for casting to them."""

from __future__ import annotations

import math

import torch

from tritonexec.builder import Value, nibbles
from tritonexec.ir.types import FLOAT8, INT4


class Nibbles(Value):
    """An int8 or uint8 value whose ONNX type has four bits."""


def element_type(x: Value) -> torch.dtype:
    return next(each for each in INT4 if INT4[each] == x.dtype) if isinstance(x, Nibbles) else x.dtype


def typed(x: Value, dtype: torch.dtype) -> Value:
    return (Nibbles if dtype in INT4 else Value)(x.builder, x.node)


def limits(dtype: torch.dtype) -> tuple[int, int]:
    return nibbles.limits(dtype) if dtype in INT4 else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def cast(x: Value, dtype: torch.dtype, saturate: int = 1) -> Value:
    if dtype in INT4:
        if x.dtype.is_floating_point:  # Out of range the result is undefined, and ONNX's reference gives 0.
            x = x.float().where((x.float() > limits(dtype)[0] - 1) & (x.float() < limits(dtype)[1] + 1), 0)
        return typed(nibbles.wrapped(x.int(), dtype), dtype)
    if dtype not in FLOAT8 or x.dtype == dtype:
        return typed(x.to(dtype), dtype)
    x, largest = x.float(), torch.finfo(dtype).max
    if saturate:
        return x.clamp(-largest, largest).to(dtype)
    # e4m3 has no infinity, so what rounds to more than 448 is NaN.
    return (x.masked_fill(x.abs() > 464, math.nan) if dtype == torch.float8_e4m3fn else x).to(dtype)
