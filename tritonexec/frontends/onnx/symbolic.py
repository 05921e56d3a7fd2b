"""Pointwise primitives on single elements, of which at least one is an open size."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tritonexec.ir.symbolic.algebra import at_most, below, ceil_div, exact_div, maximum, minimum
from tritonexec.ir.symbolic.expr import Dim, Expr, lower

UNDECIDED = None  # An element that differs between sizes in a way that no expression describes.

_HOLDS_SIZES = (torch.int32, torch.int64, torch.float32, torch.float64)
_LARGEST_EXACT = 1 << 24  # Past it, float32 skips whole numbers.
_LARGEST_DENOMINATOR = 1 << 8  # Keeps a float32 product exact for sizes in the tens of thousands.


@dataclass(frozen=True)
class Ratio:
    """A float quotient on its way to being rounded, as in `int(height / 2)`."""

    numerator: Dim
    denominator: int


def is_number(element: Any) -> bool:
    return isinstance(element, int | float)


def cast(element: Any, dtype: torch.dtype) -> Any:
    if dtype == torch.bool:
        return apply("ne", dtype, element, 0)
    if dtype not in _HOLDS_SIZES:
        return UNDECIDED
    return element if dtype.is_floating_point else apply("trunc", dtype, element)


def apply(function: str, dtype: torch.dtype, *elements: Any) -> Any:
    if function == "where":
        condition, a, b = elements
        return a if a == b else UNDECIDED if condition is UNDECIDED else a if condition else b
    if dtype == torch.bool and function in _DECISIVE and _DECISIVE[function] in elements:
        return _DECISIVE[function]
    if function in _ROUNDINGS and isinstance(elements[0], Ratio):
        return _ROUNDINGS[function](elements[0].numerator, elements[0].denominator)
    if any(isinstance(x, float) and not abs(x) <= _LARGEST_EXACT for x in elements):
        return UNDECIDED
    operands = [int(x) if isinstance(x, float) and x.is_integer() else x for x in elements]
    if dtype.is_floating_point and function in ("mul", "div") and (ratio := _ratio(function, *operands)):
        return ratio
    if function in _RULES and all(isinstance(each, Dim) for each in operands):
        return (exact_div if function == "div" and dtype.is_floating_point else _RULES[function])(*operands)
    return UNDECIDED


def _ratio(function: str, a: Any, b: Any) -> Ratio | None:
    if function == "div":
        inexact = isinstance(a, Expr) and isinstance(b, int) and b > 0 and exact_div(a, b) is None
        return Ratio(a, b) if inexact else None
    size, factor = (a, b) if isinstance(a, Expr) else (b, a)
    if isinstance(size, Expr) and isinstance(factor, float) and (factor * _LARGEST_DENOMINATOR).is_integer():
        numerator, denominator = factor.as_integer_ratio()
        return Ratio(size * numerator, denominator)
    return None


def _provable(yes: bool, no: bool) -> bool | None:
    return UNDECIDED if yes == no else yes


def _differ(a: Dim, b: Dim) -> bool:
    return below(a, b) or below(b, a)


def _truncated(a: Dim, b: Dim) -> Dim | None:
    if (quotient := exact_div(a, b)) is not None:
        return quotient
    if b == 0 or lower(b) < 0:
        return UNDECIDED
    return a // b if at_most(0, a) else -(-a // b) if at_most(a, 0) else UNDECIDED


def _fmod(a: Dim, b: Dim) -> Dim | None:
    return a % b if b != 0 and at_most(0, a) and lower(b) >= 0 else UNDECIDED


_DECISIVE = {"bitwise_and": False, "bitwise_or": True}
_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "floor": operator.floordiv,
    "ceil": ceil_div,
    "trunc": _truncated,
}
_RULES: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _truncated,
    "fmod": _fmod,
    "abs": lambda a: maximum(a, -a),
    "minimum": minimum,
    "maximum": maximum,
    "eq": lambda a, b: _provable(a == b, _differ(a, b)),
    "ne": lambda a, b: _provable(_differ(a, b), a == b),
    "lt": lambda a, b: _provable(below(a, b), at_most(b, a)),
    "le": lambda a, b: _provable(at_most(a, b), below(b, a)),
    "gt": lambda a, b: _provable(below(b, a), at_most(a, b)),
    "ge": lambda a, b: _provable(at_most(b, a), below(a, b)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda a: a),
}
