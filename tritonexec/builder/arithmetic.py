"""Arithmetic, rounding and casts."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from tritonexec.builder.core import Value, alias, op
from tritonexec.builder.promotion import (
    Operand,
    Scalar,
    apply,
    apply_precisely,
    cast,
    elementwise,
    primitive,
    result_type,
    unify,
    widen,
)
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.expr import Expr
from tritonexec.ir.types import INTEGER_OF_WIDTH


@op
def to(x: Value, dtype: torch.dtype) -> Value:
    return cast(x, dtype)


@op
def type_as(x: Value, other: Value) -> Value:
    return cast(x, other.dtype)


def _cast_to(name: str, dtype: torch.dtype) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        return cast(x, dtype)

    function.__name__ = name
    return op(function)


for _name in ("bool", "short", "int", "long", "half", "bfloat16", "float", "double"):
    _cast_to(_name, getattr(torch, _name))
_cast_to("byte", torch.uint8)
_cast_to("char", torch.int8)


def _add_scaled(function: str, x: Operand, other: Operand, alpha: Scalar) -> Value:
    if alpha == 1:
        return apply_precisely(function, x, other)
    dtype = result_type(x, other)
    require(dtype.is_floating_point or not isinstance(alpha, float), "integers need an integer alpha")
    x, other, factor = widen(x, other, alpha, dtype=dtype)
    return cast(apply(function, x, other * factor), dtype)


@op
def add(x: Operand, other: Operand, alpha: Scalar = 1) -> Value:
    return _add_scaled("add", x, other, alpha)


@op
def sub(x: Operand, other: Operand, alpha: Scalar = 1) -> Value:
    return _add_scaled("sub", x, other, alpha)


@op
def rsub(x: Operand, other: Operand, alpha: Scalar = 1) -> Value:
    return _add_scaled("sub", other, x, alpha)


@op
def mul(x: Operand, other: Operand) -> Value:
    return apply_precisely("mul", x, other)


@op
def div(x: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    require(rounding_mode in (None, "trunc", "floor"), f"there is no rounding mode {rounding_mode!r}")
    if rounding_mode is None:
        return apply_precisely("div", x, other, to_float=True)
    if rounding_mode == "floor":
        return floor_divide(x, other)
    dtype = result_type(x, other)
    if isinstance(other, Value) and other.ndim:
        return trunc(apply("div", x, other))
    return cast(trunc(apply("div", *widen(x, other, dtype=dtype))), dtype)


@op
def true_divide(x: Operand, other: Operand) -> Value:
    return div(x, other)


def _overshoots(rest: Value, divisor: Value) -> Value:
    """Where division that rounds towards zero, and leaves `rest`, gives one more than rounding down."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@elementwise(2)
def floor_divide(x: Value, other: Value) -> Value:
    quotient, rest = apply("div", x, other), fmod(x, other)
    if not x.dtype.is_floating_point:
        return quotient - cast(_overshoots(rest, other), x.dtype) if x.dtype.is_signed else quotient
    # As Python does it: the floor of a rounded quotient can be one too high.
    exact = (x - rest) / other - cast(_overshoots(rest, other), x.dtype)
    whole = floor(exact)
    whole = (whole + 1).where(exact - whole > 0.5, whole).where(exact != 0, copysign(0.0, quotient))
    return whole.where(other != 0, quotient)


fmod = primitive("fmod", 2)


@op
def remainder(x: Operand, other: Operand) -> Value:
    x, other = unify(x, other)
    rest = fmod(x, other)
    return (rest + other).where(_overshoots(rest, other), rest) if x.dtype.is_signed else rest


gcd = primitive("gcd", 2)


@op
def lcm(x: Operand, other: Operand) -> Value:
    x, other = unify(x, other)
    divisor = gcd(x, other)
    return abs(apply("div", x, divisor.where(divisor != 0, 1))) * abs(other)


_FAST_POWERS: dict[float, Callable[[Value], Value]] = {
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@op
def pow_(x: Operand, exponent: Operand) -> Value:
    if not isinstance(x, Value) or isinstance(exponent, Value | Expr):
        return apply("pow", x, exponent)
    dtype = result_type(x, exponent)
    require(dtype.is_floating_point or exponent >= 0, "integers have no negative powers")
    x = cast(x, dtype)
    if exponent in (0, 1, 2):
        return x.ones_like() if exponent == 0 else x if exponent == 1 else x * x
    if exponent in _FAST_POWERS:
        return cast(_FAST_POWERS[exponent](*widen(x, dtype=dtype)), dtype)
    return apply("pow", x, exponent)


def pow_by_number(x: Value, exponent: Value) -> Value:
    """`pow_` for a Python number that only a run knows. Torch takes a root for 0.5 and -0.5, and a root
    differs from a power at -inf and at -0.0.
    """
    result = pow_(x, exponent)
    for root in (0.5, -0.5) if exponent.dtype.is_floating_point else ():
        result = pow_(cast(x, result.dtype), root).where(exponent == root, result)
    return result


@op
def float_power(x: Operand, exponent: Operand) -> Value:
    return pow_(*(cast(each, torch.float64) if isinstance(each, Value) else each for each in (x, exponent)))


@op
def square(x: Value) -> Value:
    return pow_(x, 2)


@op
def reciprocal(x: Value) -> Value:
    return div(1, x)


@elementwise(2, to_float=True)
def ldexp(x: Value, other: Value) -> Value:
    half = trunc(other * 0.5)  # In two steps, since the power can overflow where the product does not.
    return x * half.exp2() * (other - half).where(other.isfinite(), other).exp2()


@op
def frexp(x: Value) -> tuple[Value, Value]:
    """A mantissa from 0.5 up to 1 in magnitude, and the power of two that scales it to `x`."""
    require(x.dtype.is_floating_point, "frexp takes floats")
    (wide,) = widen(x, dtype=x.dtype)
    limits = torch.finfo(wide.dtype)
    digits = -int(math.log2(limits.eps))
    half = -int(math.log2(limits.tiny))  # The exponent field of 0.5.
    is_denormal, is_plain = wide.abs() < limits.tiny, wide.isfinite() & (wide != 0)
    bits = (wide * 2.0**digits).where(is_denormal, wide).view(INTEGER_OF_WIDTH[wide.dtype.itemsize])
    power = ((bits >> digits) & (2 * half + 3)) - half
    mantissa = (bits - (power << digits)).view(wide.dtype).where(is_plain, wide)
    return cast(mantissa, x.dtype), cast((power - is_denormal * digits).where(is_plain, 0), torch.int32)


neg = primitive("neg")
copysign = primitive("copysign", 2, to_float=True)


@op
def nextafter(x: Operand, other: Operand) -> Value:
    """Neighbouring floats of one sign are neighbouring integers."""
    x, other = unify(x, other, dtype=result_type(x, other, to_float=True))
    integers = INTEGER_OF_WIDTH[x.dtype.itemsize]
    bits, outwards = x.view(integers), (x < other) == (x > 0)
    stepped = (bits + 1).where(outwards, bits - 1)
    smallest = (other.view(integers) & torch.iinfo(integers).min) | 1
    result = smallest.where(x == 0, stepped).view(x.dtype).where(x != other, other)
    return (x + other).where(x.isnan() | other.isnan(), result)


@op
def positive(x: Value) -> Value:
    return x


@op
def abs_(x: Value) -> Value:
    return apply("abs", x) if x.dtype.is_signed else x


@op
def sign(x: Value) -> Value:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype) if x.dtype.is_signed else cast(x != 0, x.dtype)


def _whole(function: str, x: Value) -> Value:
    return apply(function, x) if x.dtype.is_floating_point else x


@op
def floor(x: Value) -> Value:
    return _whole("floor", x)


@op
def ceil(x: Value) -> Value:
    return _whole("ceil", x)


@op
def trunc(x: Value) -> Value:
    return _whole("trunc", x)


@op
def round_(x: Value, decimals: int = 0) -> Value:
    if decimals == 0:
        return _whole("round", x)
    require(x.dtype.is_floating_point, "only floats are rounded to decimals")
    (wide,), scale = widen(x, dtype=x.dtype), 10.0 ** abs(decimals) if abs(decimals) <= 308 else math.inf
    return cast(round_(wide * scale) / scale if decimals > 0 else round_(wide / scale) * scale, x.dtype)


@op
def frac(x: Value) -> Value:
    return x - apply("trunc", x)


@elementwise(3)
def addcmul(x: Value, tensor1: Value, tensor2: Value, value: Scalar = 1) -> Value:
    return x + (tensor1 if value == 1 else apply("mul", *unify(tensor1, value, dtype=x.dtype))) * tensor2


@elementwise(3, to_float=True)
def addcdiv(x: Value, tensor1: Value, tensor2: Value, value: Scalar = 1) -> Value:
    return x + (tensor1 if value == 1 else tensor1 * value) / tensor2


@elementwise(3, to_float=True)
def lerp(x: Value, end: Value, weight: Value) -> Value:
    # Measured from the nearer end, so that weights of 0 and 1 give the ends exactly.
    near = weight.abs() < 0.5
    return x.where(near, end) + weight.where(near, weight - 1) * (end - x)


alias(sub, "subtract")
alias(mul, "multiply")
alias(div, "divide")
alias(neg, "negative")
alias(abs_, "absolute")
alias(sign, "sgn")
alias(trunc, "fix")
