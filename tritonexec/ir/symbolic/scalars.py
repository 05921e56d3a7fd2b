"""The pointwise primitives on single elements, of which at least one is symbolic or unknown.

Elements that are all plain numbers are left to torch, so that they round and wrap as they do in a run.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tritonexec.ir.symbolic import algebra
from tritonexec.ir.symbolic.expr import Dim, Expr, lower, upper

UNKNOWN = None  # An element that no expression describes.

# The outcomes of each comparison when its first operand is less than, equal to and greater than its second.
COMPARISONS = {
    "lt": (True, False, False),
    "le": (True, True, False),
    "eq": (False, True, False),
    "ne": (True, False, True),
    "ge": (False, True, True),
    "gt": (False, False, True),
}
# The boolean operand that decides the result, whatever the other is.
_DECIDING = {"bitwise_and": False, "mul": False, "bitwise_or": True, "add": True}
_SIZE_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)
_LARGEST_EXACT = 1 << 24  # Past it, float32 skips whole numbers.
_LARGEST_DENOMINATOR = 1 << 8  # Keeps a float32 product exact for sizes in the tens of thousands.


@dataclass(frozen=True)
class Ratio:
    """A float quotient that is about to be rounded, as in `int(height / 2)`."""

    numerator: Dim
    denominator: int


Element: TypeAlias = Dim | float | Ratio | None
AtMost: TypeAlias = Callable[[Dim, Dim], bool]


def is_number(element: Element) -> bool:
    return isinstance(element, int | float)


def fits(value: Dim, dtype: torch.dtype) -> bool:
    """Whether `dtype` is an integer type that provably holds `value`. Any size fits in 64 bits."""
    if dtype.is_floating_point or dtype == torch.bool:
        return False
    limits, ends = torch.iinfo(dtype), (lower(value), upper(value))
    return all(limits.min <= end <= limits.max or (dtype == torch.int64 and math.isinf(end)) for end in ends)


def cast(element: Element, dtype: torch.dtype) -> Any:
    """Assumes that 32 bits hold a size. A caller that needs proof asks `fits`."""
    if dtype == torch.bool:
        return apply("ne", dtype, element, 0)
    if dtype not in _SIZE_DTYPES:
        return element if isinstance(element, Expr) and fits(element, dtype) else UNKNOWN
    return element if dtype.is_floating_point else apply("trunc", dtype, element)


def apply(function: str, dtype: torch.dtype, *elements: Element, at_most: AtMost = algebra.at_most) -> Any:
    """`function` on operands of `dtype`. A caller that knows more than the ranges gives its own `at_most`."""
    if function == "where":
        condition, a, b = elements
        return a if a == b else UNKNOWN if condition is UNKNOWN else a if condition else b
    if dtype == torch.bool and function in _DECIDING and _DECIDING[function] in elements:
        return _DECIDING[function]
    if function in _ROUNDINGS and isinstance(elements[0], Ratio):
        return _ROUNDINGS[function](elements[0].numerator, elements[0].denominator)
    if any(isinstance(x, float) and not abs(x) <= _LARGEST_EXACT for x in elements):
        return UNKNOWN
    operands: list[Any] = [int(x) if isinstance(x, float) and x.is_integer() else x for x in elements]
    if dtype.is_floating_point and function in ("mul", "div") and (ratio := _ratio(function, *operands)):
        return ratio
    if not all(isinstance(each, Dim) for each in operands):
        return UNKNOWN
    if function in COMPARISONS:
        return _compare(function, operands[0], operands[1], at_most)
    if function == "div" and dtype.is_floating_point:
        return algebra.exact_div(*operands)
    result = _ARITHMETIC[function](*operands) if function in _ARITHMETIC else UNKNOWN
    may_wrap = result is not UNKNOWN and dtype not in _SIZE_DTYPES and not fits(result, dtype)
    return UNKNOWN if may_wrap else result


def _compare(function: str, a: Dim, b: Dim, at_most: AtMost) -> bool | None:
    ruled_out = at_most(b, a), at_most(a + 1, b) or at_most(b + 1, a), at_most(a, b)
    outcomes = {outcome for outcome, never in zip(COMPARISONS[function], ruled_out) if not never}
    return outcomes.pop() if len(outcomes) == 1 else UNKNOWN


def _ratio(function: str, a: Any, b: Any) -> Ratio | None:
    if function == "div":
        inexact = isinstance(a, Expr) and isinstance(b, int) and b > 0 and algebra.exact_div(a, b) is None
        return Ratio(a, b) if inexact else None
    size, factor = (a, b) if isinstance(a, Expr) else (b, a)
    if isinstance(size, Expr) and isinstance(factor, float) and (factor * _LARGEST_DENOMINATOR).is_integer():
        numerator, denominator = factor.as_integer_ratio()
        return Ratio(size * numerator, denominator)
    return None


def _truncating_div(a: Dim, b: Dim) -> Dim | None:
    if (quotient := algebra.exact_div(a, b)) is not None:
        return quotient
    if b == 0 or lower(b) < 0:
        return UNKNOWN
    return a // b if algebra.at_most(0, a) else -(-a // b) if algebra.at_most(a, 0) else UNKNOWN


def _fmod(a: Dim, b: Dim) -> Dim | None:
    return a % b if b != 0 and algebra.at_most(0, a) and lower(b) >= 0 else UNKNOWN


_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "floor": operator.floordiv,
    "ceil": algebra.ceil_div,
    "trunc": _truncating_div,
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "div": _truncating_div,
    "fmod": _fmod,
    "abs": lambda a: algebra.maximum(a, -a),
    "minimum": algebra.minimum,
    "maximum": algebra.maximum,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda a: a),
}
