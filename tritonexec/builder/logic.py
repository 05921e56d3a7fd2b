"""Comparisons, logic, bitwise ops, and the ops that choose between values."""

from __future__ import annotations

import math

import torch

from tritonexec.builder.core import Value, alias, broadcast, op
from tritonexec.builder.promotion import Operand, Scalar, apply, cast, lift, primitive, result_type, unify
from tritonexec.ir.primitives import Pointwise
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.types import dtype_name

eq, ne, lt, le, gt, ge = (primitive(name, 2) for name in ("eq", "ne", "lt", "le", "gt", "ge"))
maximum, minimum = primitive("maximum", 2), primitive("minimum", 2)

primitive("bitwise_not")
for _name in ("and", "or", "xor", "left_shift", "right_shift"):
    primitive(f"bitwise_{_name}", 2)


def _truth(x: Operand) -> Operand:
    return cast(x, torch.bool) if isinstance(x, Value) else x != 0


@op
def logical_not(x: Value) -> Value:
    return ~cast(x, torch.bool)


@op
def logical_and(x: Operand, other: Operand) -> Value:
    return apply("bitwise_and", _truth(x), _truth(other))


@op
def logical_or(x: Operand, other: Operand) -> Value:
    return apply("bitwise_or", _truth(x), _truth(other))


@op
def logical_xor(x: Operand, other: Operand) -> Value:
    return apply("bitwise_xor", _truth(x), _truth(other))


@op
def where(condition: Value, x: Operand, other: Operand) -> Value:
    is_mask = isinstance(condition, Value) and condition.dtype in (torch.bool, torch.uint8)
    require(is_mask, f"the condition must be boolean, got {condition}")
    g, dtype = condition.builder, result_type(x, other)
    sides = (cast(each, dtype) if isinstance(each, Value) else lift(g, each, dtype) for each in (x, other))
    return g.emit(Pointwise("where"), *broadcast(cast(condition, torch.bool), *sides))


@op
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return where(mask, lift(x.builder, value, x.dtype), x)


@op
def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    bounds = [each for each in (min, max) if each is not None]
    require(bounds, "clamp needs a min or a max")
    x, *limits = unify(x, *bounds)
    for bound in bounds:
        _require_within(bound, x.dtype)
    x = x if min is None else maximum(x, limits[0])
    return x if max is None else minimum(x, limits[-1])


def _require_within(bound: Operand, dtype: torch.dtype) -> None:
    """As in torch, a small negative bound of an unsigned dtype wraps around; any other is an error."""
    if type(bound) is int and not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        require(
            (limits.min or -limits.max) <= bound <= limits.max, f"{dtype_name(dtype)} cannot hold {bound}"
        )


@op
def clamp_min(x: Value, min: Operand) -> Value:
    return clamp(x, min)


@op
def clamp_max(x: Value, max: Operand) -> Value:
    return clamp(x, None, max)


@op
def fmax(x: Operand, other: Operand) -> Value:
    x, other = unify(x, other)
    return where(isnan(other) | (x > other), x, other)


@op
def fmin(x: Operand, other: Operand) -> Value:
    x, other = unify(x, other)
    return where(isnan(other) | (x < other), x, other)


@op
def heaviside(x: Value, values: Operand) -> Value:
    x, values = unify(x, values)
    return where(x == 0, values, cast(x > 0, x.dtype))


def _everywhere(x: Value, answer: bool) -> Value:
    return lift(x.builder, answer, torch.bool, x.shape)


@op
def isnan(x: Value) -> Value:
    return x != x if x.dtype.is_floating_point else _everywhere(x, False)


@op
def isinf(x: Value) -> Value:
    return abs(x) == math.inf if x.dtype.is_floating_point else _everywhere(x, False)


@op
def isposinf(x: Value) -> Value:
    return x == math.inf if x.dtype.is_floating_point else _everywhere(x, False)


@op
def isneginf(x: Value) -> Value:
    return x == -math.inf if x.dtype.is_floating_point else _everywhere(x, False)


@op
def isfinite(x: Value) -> Value:
    return abs(x) < math.inf if x.dtype.is_floating_point else _everywhere(x, True)


@op
def signbit(x: Value) -> Value:
    return (apply("copysign", 1.0, x) if x.dtype.is_floating_point else x) < 0


@op
def isclose(x: Value, other: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Value:
    require(x.dtype == other.dtype, f"cannot compare {dtype_name(x.dtype)} with {dtype_name(other.dtype)}")
    same = (x == other) | (isnan(x) & isnan(other)) if equal_nan else x == other
    if rtol == atol == 0:
        return same
    x, other = unify(x, other, dtype=result_type(x, to_float=True))
    error = abs(x - other)
    return same | (isfinite(error) & (error <= abs(other * rtol) + atol))


@op
def nan_to_num(
    x: Value, nan: Scalar | None = 0.0, posinf: Scalar | None = None, neginf: Scalar | None = None
) -> Value:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    result = where(isnan(x), 0.0 if nan is None else nan, x)
    result = where(isposinf(x), largest if posinf is None else posinf, result)
    return where(isneginf(x), -largest if neginf is None else neginf, result)


alias(ne, "not_equal")
alias(lt, "less")
alias(le, "less_equal")
alias(gt, "greater")
alias(ge, "greater_equal")
alias(clamp, "clip")
