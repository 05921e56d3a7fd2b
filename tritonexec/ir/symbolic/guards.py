"""Conditions on sizes that a traced graph relies on, beyond each size's own range."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from tritonexec.errors import GraphError
from tritonexec.ir.symbolic.expr import BinaryOp, Dim, FloorDiv, Max, Min, Mod, Sum, Variable

# A number, the name of a size, or `(operator, operand, ...)`.
Formula: TypeAlias = "int | float | str | tuple[Any, ...]"

MAX_DEPTH = 64

_INFIX: dict[str, Callable[..., Any]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": lambda *conditions: all(conditions),
    "or": lambda *conditions: any(conditions),
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **_INFIX,
    "not": operator.not_,
    "min": min,
    "max": max,
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "float": float,
    "sqrt": math.sqrt,
    "pow": math.pow,
}
_ATOMS: dict[type, str] = {FloorDiv: "//", Mod: "%", Min: "min", Max: "max"}


def of_dim(dim: Dim) -> Formula:
    if isinstance(dim, Variable):
        return dim.name
    if isinstance(dim, BinaryOp):
        return (_ATOMS[type(dim)], of_dim(dim.left), of_dim(dim.right))
    if not isinstance(dim, Sum):
        return dim  # type: ignore[return-value]
    products = [
        [*map(of_dim, atoms), *([] if scale == 1 and atoms else [scale])] for atoms, scale in dim.args
    ]
    terms = [factors[0] if len(factors) == 1 else ("*", *factors) for factors in products]
    return terms[0] if len(terms) == 1 else ("+", *terms)


def holds(formula: Formula, sizes: Mapping[str, int]) -> bool:
    try:
        return bool(value_of(formula, sizes))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return False


def value_of(formula: Formula, sizes: Mapping[str, int]) -> Any:
    if isinstance(formula, tuple):
        return _OPERATORS[formula[0]](*(value_of(each, sizes) for each in formula[1:]))
    return sizes[formula] if isinstance(formula, str) else formula


def names_in(formula: Formula) -> set[str]:
    if isinstance(formula, tuple):
        return set().union(*map(names_in, formula[1:]))
    return {formula} if isinstance(formula, str) else set()


def spell(formula: Formula, nested: bool = False) -> str:
    if not isinstance(formula, tuple):
        return str(formula)
    head, *operands = formula
    if head not in _INFIX:
        return f"{head}({', '.join(map(spell, operands))})"
    text = f" {head} ".join(spell(each, nested=True) for each in operands)
    return f"({text})" if nested else text


def to_json(formula: Formula) -> Any:
    return [to_json(each) for each in formula] if isinstance(formula, tuple) else formula


def from_json(data: Any, depth: int = 0) -> Formula:
    if isinstance(data, int | float | str):
        return data
    if depth > MAX_DEPTH or not isinstance(data, list) or data[0] not in _OPERATORS:
        raise GraphError(f"a guard has an unknown operator, or nests deeper than {MAX_DEPTH}")
    return (data[0], *(from_json(each, depth + 1) for each in data[1:]))
