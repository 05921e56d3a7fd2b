"""Torch's type promotion, and the rule that one op on half types computes in float32 and rounds once."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from tritonexec.builder.arguments import broadcast_shapes
from tritonexec.builder.core import GraphBuilder, Value, broadcast_to, builder_of, op
from tritonexec.errors import GraphError
from tritonexec.ir.primitives import Cast, Full, Pointwise
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.sources import convert
from tritonexec.ir.symbolic.expr import Expr, Index
from tritonexec.ir.types import HALVES, TensorType, compute_dtype, dtype_name

Scalar: TypeAlias = bool | int | float | Expr
Operand: TypeAlias = Value | Scalar


def result_type(*operands: Operand, to_float: bool = False) -> torch.dtype:
    """The highest category wins: float, integer, then bool. Within it, tensors with axes outrank those of
    rank 0, which outrank numbers.
    """
    tiers: dict[int, torch.dtype] = {}
    for each in operands:
        tier, dtype = (int(not each.ndim), each.dtype) if isinstance(each, Value) else (2, scalar_type(each))
        tiers[tier] = promote_types(tiers.get(tier, dtype), dtype)
    result = max((tiers[tier] for tier in sorted(tiers)), key=_category)
    return torch.float32 if to_float and not result.is_floating_point else result


def promote_types(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    try:
        return a if a == b else torch.promote_types(a, b)
    except RuntimeError:
        raise GraphError(f"{dtype_name(a)} and {dtype_name(b)} have no common type") from None


def scalar_type(number: Scalar) -> torch.dtype:
    if not isinstance(number, Scalar):
        raise GraphError(f"expected a value of the graph or a number, got {type(number).__name__}")
    return (
        torch.bool
        if isinstance(number, bool)
        else torch.float32
        if isinstance(number, float)
        else torch.int64
    )


def cast(x: Value, dtype: torch.dtype) -> Value:
    require(isinstance(dtype, torch.dtype), f"{dtype!r} is not a torch dtype")
    return x if x.dtype == dtype else x.builder.emit(Cast(dtype), x)


def lift(g: GraphBuilder, x: Operand, dtype: torch.dtype, shape: Index = ()) -> Value:
    """A value or a number as a value of this dtype and shape."""
    return (
        broadcast_to(cast(x, dtype), shape)
        if isinstance(x, Value)
        else g.emit(Full(TensorType(shape, dtype), x))
    )


def unify(*operands: Operand, dtype: torch.dtype | None = None) -> list[Value]:
    """The operands, promoted to one dtype and broadcast to one shape."""
    g, promoted = builder_of(*operands), result_type(*operands)
    shape = broadcast_shapes(*(each.shape for each in operands if isinstance(each, Value)))
    return [lift(g, each, dtype or promoted, shape) for each in operands]


def apply(function: str, *operands: Operand, to_float: bool = False) -> Value:
    """One primitive function. Numbers are first rounded to the result's dtype, as for a comparison."""
    values = unify(*operands, dtype=result_type(*operands, to_float=True) if to_float else None)
    return values[0].builder.emit(Pointwise(function), *values)


def apply_precisely(function: str, *operands: Operand, to_float: bool = False) -> Value:
    """One primitive function, in which a number keeps float32's precision beside a half tensor."""
    dtype = result_type(*operands, to_float=to_float)
    if dtype not in HALVES or all(_is_exact(each, dtype) for each in operands):
        return apply(function, *operands, to_float=to_float)
    return cast(apply(function, *widen(*operands, dtype=dtype)), dtype)


def widen(*operands: Operand, dtype: torch.dtype) -> list[Value]:
    """The operands of an op that gives `dtype`, in the type that it computes in. Shapes stay."""
    g, wide = builder_of(*operands), compute_dtype(dtype)
    rounded = [cast(x, dtype) if isinstance(x, Value) and x.ndim else x for x in operands]
    return [cast(x, wide) if isinstance(x, Value) else lift(g, x, wide) for x in rounded]


def elementwise(
    arity: int = 1, to_float: bool = False
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Registers a formula. Its first `arity` operands come promoted and widened; its result is rounded."""

    def register(formula: Callable[..., Value]) -> Callable[..., Value]:
        signature = inspect.signature(formula)

        @functools.wraps(formula)
        def rounded(*args: Any, **kwargs: Any) -> Value:
            if len(args) < arity:
                bound = signature.bind(*args, **kwargs)
                args, kwargs = bound.args, bound.kwargs
            dtype = result_type(*args[:arity], to_float=to_float)
            result = formula(*widen(*args[:arity], dtype=dtype), *args[arity:], **kwargs)
            return cast(result, dtype) if result.dtype.is_floating_point and dtype in HALVES else result

        vars(rounded)["arity"] = arity  # Tells the stubs which operands may be numbers.
        return op(rounded)

    return register


def primitive(name: str, arity: int = 1, to_float: bool = False) -> Callable[..., Value]:
    """Registers the primitive function `name` as an op."""

    def unary(x: Value) -> Value:
        return apply(name, x, to_float=to_float)

    def binary(x: Operand, other: Operand) -> Value:
        return apply(name, x, other, to_float=to_float)

    function: Callable[..., Value] = unary if arity == 1 else binary
    function.__name__ = function.__qualname__ = name
    function.__module__ = sys._getframe(1).f_globals["__name__"]  # The catalogue groups ops by module.
    return op(function)


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _is_exact(x: Operand, dtype: torch.dtype) -> bool:
    if isinstance(x, Value):
        return x.ndim > 0 or x.dtype == dtype
    return not isinstance(x, Expr) and convert(x, dtype) == x
