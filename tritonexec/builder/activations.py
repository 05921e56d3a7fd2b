"""The activations of `torch.nn.functional`, as they behave in inference."""

from __future__ import annotations

import math

from tritonexec.builder.arguments import to_axis
from tritonexec.builder.core import Value, alias, op
from tritonexec.builder.promotion import Scalar, cast, elementwise, lift, result_type, unify, widen
from tritonexec.ir.primitives.checks import require


@op
def relu(x: Value) -> Value:
    return x.maximum(0)


@op
def relu6(x: Value) -> Value:
    return x.clamp(0, 6)


@op
def hardtanh(x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    require(min_val <= max_val, f"min_val {min_val} is above max_val {max_val}")
    return x.clamp(min_val, max_val) if x.dtype.is_floating_point else x.clamp(int(min_val), int(max_val))


@elementwise()
def threshold(x: Value, threshold: Scalar, value: Scalar) -> Value:
    return x.masked_fill(x <= lift(x.builder, threshold, x.dtype), value)


@elementwise(to_float=True)
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return x.where(x > 0, x * negative_slope)


@op
def rrelu(x: Value, lower: float = 1 / 8, upper: float = 1 / 3) -> Value:
    return leaky_relu(x, (lower + upper) / 2)


@op
def prelu(x: Value, weight: Value) -> Value:
    channels = x.shape[1] if x.ndim > 1 else 1
    require(
        weight.ndim <= 1 and weight.numel() in (1, channels),
        f"expected one slope, or one for each channel of {x}, got {weight}",
    )
    x, slope = unify(x, weight.reshape([weight.numel(), *[1] * (x.ndim - 2)] if x.ndim > 1 else []))
    return x.where(x > 0, x * slope)


@elementwise(to_float=True)
def elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    return _times(x, scale).where(x > 0, _times(_times(x, input_scale).expm1(), alpha * scale))


def _times(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


@op
def selu(x: Value) -> Value:
    return elu(x, 1.6732632423543772, 1.0507009873554805)


@op
def celu(x: Value, alpha: float = 1.0) -> Value:
    require(alpha != 0, "alpha cannot be 0")
    return elu(x, alpha, 1.0, 1 / alpha)


@elementwise(to_float=True)
def gelu(x: Value, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    if approximate == "none":
        return x * 0.5 * ((x * math.sqrt(0.5)).erf() + 1)
    return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).tanh() + 1)


@elementwise(to_float=True)
def sigmoid(x: Value) -> Value:
    return 1 / ((-x).exp() + 1)


@elementwise(to_float=True)
def silu(x: Value) -> Value:
    return x / ((-x).exp() + 1)


@elementwise(to_float=True)
def logsigmoid(x: Value) -> Value:
    return x.minimum(0) - (-abs(x)).exp().log1p()


@elementwise(to_float=True)
def softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    scaled = _times(x, beta)
    smooth = scaled.exp().log1p()
    return x.where(scaled > threshold, smooth if beta == 1 else smooth / beta)


@elementwise(to_float=True)
def mish(x: Value) -> Value:
    return x * x.exp().log1p().tanh()


@op
def softsign(x: Value) -> Value:
    return x / (abs(x) + 1)


@elementwise(to_float=True)
def hardsigmoid(x: Value) -> Value:
    return relu6(x + 3) / 6


@elementwise(to_float=True)
def hardswish(x: Value) -> Value:
    return x * relu6(x + 3) / 6


@op
def hardshrink(x: Value, lambd: float = 0.5) -> Value:
    return x.masked_fill(abs(x) <= lambd, 0)


@elementwise(to_float=True)
def softshrink(x: Value, lambd: float = 0.5) -> Value:
    require(lambd >= 0, "lambd cannot be negative")
    return (x - lambd).where(x > lambd, (x + lambd).where(x < -lambd, x * 0))


@op
def tanhshrink(x: Value) -> Value:
    return x - x.tanh()


@op
def glu(x: Value, dim: int = -1) -> Value:
    require(x.ndim and x.shape[to_axis(dim, x.ndim)] % 2 != 1, f"cannot halve axis {dim} of {x}")
    halves = x.unflatten(dim, (2, x.shape[dim] // 2)).unbind(to_axis(dim, x.ndim))
    dtype = result_type(x, to_float=True)
    signal, gate = widen(*halves, dtype=dtype)
    return cast(signal * sigmoid(gate), dtype)


alias(sigmoid, "expit")
alias(logsigmoid, "log_sigmoid")
