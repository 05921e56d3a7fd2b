"""Random numbers. They come from the executor's stream, so a `seed` attribute has no effect."""

from __future__ import annotations

from typing import Any

from tritonexec.builder import Value
from tritonexec.frontends.onnx.lowering import OperatorCall, lowers
from tritonexec.frontends.onnx.tensors import dtype_of
from tritonexec.ir.types import compute_dtype


@lowers("RandomUniformLike")
def uniform_like(x: Value, *, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0) -> Value:
    return x.rand_like(dtype_of(dtype) if dtype else x.dtype) * (high - low) + low


@lowers("RandomNormalLike")
def normal_like(x: Value, *, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0) -> Value:
    result = dtype_of(dtype) if dtype else x.dtype
    return (x.randn_like(compute_dtype(result)) * scale + mean).to(result)


@lowers("RandomUniform")
def uniform(call: OperatorCall, *, shape: list[int], **attributes: Any) -> Value:
    return uniform_like(call.g.zeros(shape), **attributes)


@lowers("RandomNormal")
def normal(call: OperatorCall, *, shape: list[int], **attributes: Any) -> Value:
    return normal_like(call.g.zeros(shape), **attributes)


@lowers("Bernoulli")
def bernoulli(x: Value, *, dtype: int = 0, seed: float = 0) -> Value:
    return x.bernoulli().to(dtype_of(dtype) if dtype else x.dtype)


@lowers("Multinomial")
def multinomial(x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float = 0) -> Value:
    return x.float().softmax(-1).multinomial(sample_size, replacement=True).to(dtype_of(dtype))
