"""Roots, exponentials, trigonometry and special functions. Integers give float32."""

from __future__ import annotations

import math

from tritonexec.builder.core import OPS, Value, alias
from tritonexec.builder.promotion import elementwise, primitive

_CIRCULAR = ("sin", "cos", "tan", "sinh", "cosh", "tanh")

for _name in ("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p"):
    primitive(_name, to_float=True)
for _name in ("erf", "erfc", "erfcx", "erfinv", "ndtri", "i0", "i1", "lgamma"):
    primitive(_name, to_float=True)
for _name in _CIRCULAR:
    primitive(_name, to_float=True)
    alias(primitive(f"a{_name}", to_float=True), f"arc{_name}")
alias(primitive("atan2", 2, to_float=True), "arctan2")
primitive("hypot", 2, to_float=True)
alias(OPS["lgamma"], "gammaln")


@elementwise(to_float=True)
def deg2rad(x: Value) -> Value:
    return x * (math.pi / 180)


@elementwise(to_float=True)
def rad2deg(x: Value) -> Value:
    return x * (180 / math.pi)


@elementwise(to_float=True)
def angle(x: Value) -> Value:
    return x.where(x.isnan(), (x < 0).to(x.dtype) * math.pi)


@elementwise(to_float=True)
def sinc(x: Value) -> Value:
    turn = x * math.pi
    return (turn.sin() / turn).where(x != 0, 1.0)


@elementwise(to_float=True)
def logit(x: Value, eps: float | None = None) -> Value:
    if eps is not None and eps >= 0:
        x = x.clamp_max(1 - eps).masked_fill(x < eps, eps)
    return (x / (1 - x)).log()


@elementwise(2, to_float=True)
def xlogy(x: Value, other: Value) -> Value:
    return (x * other.log()).where((x != 0) | other.isnan(), 0.0)


@elementwise(2, to_float=True)
def xlog1py(x: Value, other: Value) -> Value:
    return (x * other.log1p()).where((x != 0) | other.isnan(), 0.0)


@elementwise(to_float=True)
def entr(x: Value) -> Value:
    return (-x * x.log()).masked_fill(x == 0, 0.0).masked_fill(x < 0, -math.inf)


def _gap(x: Value, other: Value) -> Value:
    """Minus the distance, which is 0 for equal infinities too."""
    return (-abs(x - other)).where(x != other, 0.0)


@elementwise(2, to_float=True)
def logaddexp(x: Value, other: Value) -> Value:
    return x.maximum(other) + _gap(x, other).exp().log1p()


@elementwise(2, to_float=True)
def logaddexp2(x: Value, other: Value) -> Value:
    return x.maximum(other) + _gap(x, other).exp2().log1p() * math.log2(math.e)


@elementwise(to_float=True)
def ndtr(x: Value) -> Value:
    return (x * -math.sqrt(0.5)).erfc() * 0.5


@elementwise(to_float=True)
def log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    return (((-t).erfcx() * 0.5).log() - t * t).where(x < -1, (t.erfc() * -0.5).log1p())


# Of digamma's asymptotic series in 1 / x ** 2, from the highest power down: Bernoulli's B(2k) / 2k.
_DIGAMMA_SERIES = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)
_DIGAMMA_SHIFT = 8


@elementwise(to_float=True)
def digamma(x: Value) -> Value:
    """Reflects a negative argument, then shifts it up to where the series is good to float64's precision."""
    positive = (1 - x).where(x < 0, x)
    far = positive + _DIGAMMA_SHIFT
    inverse_square, tail = 1 / (far * far), x.zeros_like()
    for coefficient in _DIGAMMA_SERIES:
        tail = (tail + coefficient) * inverse_square
    result = far.log() - 0.5 / far - tail
    for step in reversed(range(_DIGAMMA_SHIFT)):
        result = result - 1 / (positive + step if step else positive)
    fraction = x - x.round()
    reflected = (result - math.pi / (fraction * math.pi).tan()).where(fraction != 0, math.nan)
    return reflected.where(x < 0, result)
