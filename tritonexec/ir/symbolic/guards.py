"""Conditions on sizes that a traced graph relies on, beyond each size's own range."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tritonexec.errors import BindingError, GraphError
from tritonexec.ir.symbolic.expr import BinaryOp, Dim, FloorDiv, Max, Min, Mod, Sum, Variable

# A number, the name of a size, or `(operator, operand, ...)`.
Formula: TypeAlias = "int | float | str | tuple[Any, ...]"

MAX_DEPTH = 64


@dataclass(frozen=True)
class Operator:
    on_numbers: Callable[..., Any]
    on_tensors: str  # The name that torch and the builder have for it.
    aliases: str  # The names of its classes in sympy, and of its syntax and functions in Python.
    is_infix: bool = False
    gives: type | None = None  # The result's kind, where that is not the operands' kind.


def _infix(
    on_numbers: Callable[..., Any], on_tensors: str, aliases: str, gives: type | None = None
) -> Operator:
    return Operator(on_numbers, on_tensors, aliases, is_infix=True, gives=gives)


def _power(base: Any, exponent: Any) -> Any:
    """Exact for integers, as long as the result is within a float's range."""
    rounded = math.pow(base, exponent)
    return base**exponent if isinstance(base, int) and isinstance(exponent, int) else rounded


OPERATORS = {
    "+": _infix(lambda *terms: sum(terms), "add", "Add"),
    "*": _infix(lambda *factors: math.prod(factors), "mul", "Mul Mult"),
    "/": _infix(operator.truediv, "div", "IntTrueDiv FloatTrueDiv Div", gives=float),
    "//": _infix(operator.floordiv, "floor_divide", "FloorDiv CleanDiv"),
    "%": _infix(operator.mod, "remainder", "Mod PythonMod"),
    "&": _infix(operator.and_, "bitwise_and", "BitwiseFn_bitwise_and BitAnd"),
    "|": _infix(operator.or_, "bitwise_or", "BitwiseFn_bitwise_or BitOr"),
    "^": _infix(operator.xor, "bitwise_xor", "BitwiseFn_bitwise_xor BitXor"),
    "==": _infix(operator.eq, "eq", "Equality Eq"),
    "!=": _infix(operator.ne, "ne", "Unequality NotEq"),
    "<": _infix(operator.lt, "lt", "StrictLessThan Lt"),
    "<=": _infix(operator.le, "le", "LessThan LtE"),
    ">": _infix(operator.gt, "gt", "StrictGreaterThan Gt"),
    ">=": _infix(operator.ge, "ge", "GreaterThan GtE"),
    "and": _infix(lambda *conditions: all(conditions), "bitwise_and", "And"),
    "or": _infix(lambda *conditions: any(conditions), "bitwise_or", "Or"),
    "not": Operator(operator.not_, "bitwise_not", "Not"),
    "min": Operator(min, "minimum", "Min min sym_min"),
    "max": Operator(max, "maximum", "Max max sym_max"),
    "abs": Operator(abs, "abs", "Abs abs"),
    "floor": Operator(math.floor, "floor", "FloorToInt floor", gives=int),
    "ceil": Operator(math.ceil, "ceil", "CeilToInt ceiling ceil", gives=int),
    "trunc": Operator(math.trunc, "trunc", "TruncToInt TruncToFloat trunc int", gives=int),
    "round": Operator(round, "round", "RoundToInt round", gives=int),
    "float": Operator(float, "positive", "ToFloat float sym_float", gives=float),
    "sqrt": Operator(math.sqrt, "sqrt", "OpaqueUnaryFn_sqrt sqrt _sym_sqrt", gives=float),
    "pow": Operator(_power, "pow", "Pow PowByNatural FloatPow"),
}
_ATOMS: dict[type, str] = {FloorDiv: "//", Mod: "%", Min: "min", Max: "max"}


@dataclass(frozen=True)
class SizeRule:
    condition: Formula
    node: str  # What needs it.

    def check(self, sizes: Mapping[str, int]) -> None:
        if not holds(self.condition, sizes):
            found = spell_sizes(self.condition, sizes)
            raise BindingError(f"{self.node} needs {spell(self.condition)}, got {found}")

    def to_json(self) -> list[Any]:
        return [to_json(self.condition), self.node]

    @staticmethod
    def from_json(data: Any) -> SizeRule:
        if not (isinstance(data, list) and len(data) == 2):
            raise GraphError("a rule about sizes must be a guard and its text")
        return SizeRule(from_json(data[0]), str(data[1]))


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
        return OPERATORS[formula[0]].on_numbers(*(value_of(each, sizes) for each in formula[1:]))
    return sizes[formula] if isinstance(formula, str) else formula


def names_in(formula: Formula) -> set[str]:
    if isinstance(formula, tuple):
        return set().union(*map(names_in, formula[1:]))
    return {formula} if isinstance(formula, str) else set()


def spell_sizes(formula: Formula, sizes: Mapping[str, int]) -> str:
    """The values of the sizes that `formula` names, for a message."""
    return ", ".join(f"{name} = {sizes.get(name)}" for name in sorted(names_in(formula)))


def spell(formula: Formula, nested: bool = False) -> str:
    if not isinstance(formula, tuple):
        return str(formula)
    head, *operands = formula
    if not OPERATORS[head].is_infix:
        return f"{head}({', '.join(map(spell, operands))})"
    text = f" {head} ".join(spell(each, nested=True) for each in operands)
    return f"({text})" if nested else text


def to_json(formula: Formula) -> Any:
    return [to_json(each) for each in formula] if isinstance(formula, tuple) else formula


def from_json(data: Any, depth: int = 0) -> Formula:
    if isinstance(data, int | float | str):
        return data
    head = data[0] if isinstance(data, list) and data else None
    if depth > MAX_DEPTH or not isinstance(head, str) or head not in OPERATORS:
        raise GraphError(f"a guard has an unknown operator, or nests deeper than {MAX_DEPTH}")
    return (data[0], *(from_json(each, depth + 1) for each in data[1:]))
