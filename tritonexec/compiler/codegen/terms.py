"""Triton expressions, built with Python's operators. A term knows its precedence and its shape.

Terms are made only from names, numbers and other terms, and a kernel's lines only from terms. So a template
cannot paste `size0 + 77` in front of `// S`, and never writes a parenthesis itself.
"""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import Any, NoReturn, TypeAlias

# For each axis the name of its block, or "1" where the value is broadcast. A scalar has ().
Shape: TypeAlias = tuple[str, ...]


class _Precedence(IntEnum):
    """Python's, from the loosest."""

    COMPARISON = auto()
    OR = auto()
    XOR = auto()
    AND = auto()
    SUM = auto()
    PRODUCT = auto()
    UNARY = auto()
    PRIMARY = auto()


_BINARY: dict[type[ast.AST], tuple[str, _Precedence]] = {
    ast.Eq: ("==", _Precedence.COMPARISON),
    ast.NotEq: ("!=", _Precedence.COMPARISON),
    ast.Lt: ("<", _Precedence.COMPARISON),
    ast.LtE: ("<=", _Precedence.COMPARISON),
    ast.Gt: (">", _Precedence.COMPARISON),
    ast.GtE: (">=", _Precedence.COMPARISON),
    ast.BitOr: ("|", _Precedence.OR),
    ast.BitXor: ("^", _Precedence.XOR),
    ast.BitAnd: ("&", _Precedence.AND),
    ast.Add: ("+", _Precedence.SUM),
    ast.Sub: ("-", _Precedence.SUM),
    ast.Mult: ("*", _Precedence.PRODUCT),
    ast.Div: ("/", _Precedence.PRODUCT),
    ast.FloorDiv: ("//", _Precedence.PRODUCT),
    ast.Mod: ("%", _Precedence.PRODUCT),
}


def _operator(kind: type[ast.AST]) -> Callable[[Term, Operand], Term]:
    return lambda left, right: _binary(kind, left, as_term(right))


def _reflected(kind: type[ast.AST]) -> Callable[[Term, Operand], Term]:
    return lambda right, left: _binary(kind, as_term(left), right)


class Term:
    """As with a tensor, `==` builds a comparison. To ask whether two terms are the same, compare `text`."""

    __slots__ = ("_precedence", "shape", "text")

    def __init__(self, text: str, precedence: _Precedence, shape: Shape) -> None:
        self.text, self._precedence, self.shape = text, precedence, shape

    __add__, __radd__ = _operator(ast.Add), _reflected(ast.Add)
    __sub__, __rsub__ = _operator(ast.Sub), _reflected(ast.Sub)
    __mul__, __rmul__ = _operator(ast.Mult), _reflected(ast.Mult)
    __truediv__, __rtruediv__ = _operator(ast.Div), _reflected(ast.Div)
    __floordiv__, __rfloordiv__ = _operator(ast.FloorDiv), _reflected(ast.FloorDiv)
    __mod__, __rmod__ = _operator(ast.Mod), _reflected(ast.Mod)
    __and__, __or__, __xor__ = _operator(ast.BitAnd), _operator(ast.BitOr), _operator(ast.BitXor)
    __lt__, __le__ = _operator(ast.Lt), _operator(ast.LtE)
    __gt__, __ge__ = _operator(ast.Gt), _operator(ast.GtE)

    def __eq__(self, other: Operand) -> Term:  # type: ignore[override]
        return _binary(ast.Eq, self, as_term(other))

    def __ne__(self, other: Operand) -> Term:  # type: ignore[override]
        return _binary(ast.NotEq, self, as_term(other))

    def __neg__(self) -> Term:
        return Term(f"-{self}", _Precedence.UNARY, self.shape)

    def __invert__(self) -> Term:
        return Term(f"~{self}", _Precedence.UNARY, self.shape)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} has a value only when the kernel runs")

    def __repr__(self) -> str:
        """Reads as one operand, whatever text is put around it."""
        return self._at_least(_Precedence.PRIMARY)

    def __call__(self, *arguments: Argument, **options: Argument | str) -> Term:
        """A call that works element by element, unless `shaped` follows. None stands for no argument."""
        given = [_argument(each) for each in arguments if each is not None]
        texts = [each.text for each in given]
        for key, value in options.items():
            if value is not None:
                texts.append(
                    f'{key}="{value}"' if isinstance(value, str) else f"{key}={_argument(value).text}"
                )
        shape = common_shape(self.shape, *(each.shape for each in given))
        return Term(f"{self}({', '.join(texts)})", _Precedence.PRIMARY, shape)

    def attribute(self, member: str) -> Term:
        return Term(f"{self}.{name(member)}", _Precedence.PRIMARY, self.shape)

    def to(self, dtype: Term, bitcast: bool = False) -> Term:
        return self.attribute("to")(dtype, bitcast=bitcast or None)

    @property
    def T(self) -> Term:
        return self.attribute("T").shaped(self.shape[::-1])

    def unsqueeze(self, axis: int) -> Term:
        before, after = self.shape[:axis], self.shape[axis:]
        index = ", ".join([*(":" for _ in before), "None", *(":" for _ in after)])
        return Term(f"{self}[{index}]", _Precedence.PRIMARY, (*before, "1", *after))

    def shaped(self, shape: Shape) -> Term:
        """The same expression, for a function whose result has this shape and not that of its arguments."""
        return Term(self.text, self._precedence, shape)

    @property
    def is_name(self) -> bool:
        return self.text.isidentifier()

    @property
    def is_zero(self) -> bool:
        return self.text == "0"

    def _at_least(self, precedence: int) -> str:
        return self.text if self._precedence >= precedence else f"({self.text})"


Operand: TypeAlias = Term | int | float
Argument: TypeAlias = Operand | tuple[Operand, ...] | list[Any] | None


def name(path: str, shape: Shape = ()) -> Term:
    """A variable, or a member of a module such as `tl.float32`."""
    if not all(map(str.isidentifier, path.split("."))):
        raise ValueError(f"{path!r} is not a name")
    return Term(path, _Precedence.PRIMARY, shape)


def as_term(x: Operand) -> Term:
    if isinstance(x, Term):
        return x
    if not isinstance(x, int | float):
        raise TypeError(f"an operand must be a term or a number, got {x!r}")
    if isinstance(x, float) and not math.isfinite(x):
        return Term(f'float("{x}")', _Precedence.PRIMARY, ())
    text = str(x)
    return Term(text, _Precedence.UNARY if text[0] == "-" else _Precedence.PRIMARY, ())


def plus(a: Term, b: Term) -> Term:
    """A sum of indices or addresses, which leaves out a zero."""
    return b if a.is_zero else a if b.is_zero else a + b


def formula(spelling: str, *operands: Term) -> Term:
    """A spelling from a table of functions, such as `"tx_hide_ramp({0}) // {1}"`, for these operands."""

    def build(node: ast.expr) -> Term:
        match node:
            case ast.Set(elts=[ast.Constant(value=int(position))]):  # That is how Python reads `{0}`.
                return operands[position]
            case ast.Constant(value=int(value) | float(value)):
                return as_term(value)
            case ast.Name(id=path):
                return name(path)
            case ast.Attribute(value=owner, attr=member):
                return build(owner).attribute(member)
            case ast.Call(func=function, args=arguments, keywords=[]):
                return build(function)(*map(build, arguments))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -build(operand)
            case ast.UnaryOp(op=ast.Invert(), operand=operand):
                return ~build(operand)
            case ast.BinOp(left=left, op=kind, right=right):
                return _binary(type(kind), build(left), build(right))
            case ast.Compare(left=left, ops=[comparison], comparators=[right]):
                return _binary(type(comparison), build(left), build(right))
        raise ValueError(f"no term stands for {ast.unparse(node)} in {spelling}")

    return build(_parse(spelling))


def common_shape(*shapes: Shape) -> Shape:
    """The shape that these broadcast to."""
    tiles = [shape for shape in shapes if shape]
    if len(tiles) == 1:
        return tiles[0]
    return tuple(next((block for block in axis if block != "1"), "1") for axis in zip(*tiles, strict=True))


def _binary(kind: type[ast.AST], left: Term, right: Term) -> Term:
    """Operators group from the left, but comparisons would form a chain, so neither side may be one."""
    symbol, precedence = _BINARY[kind]
    first = left._at_least(precedence + 1 if precedence is _Precedence.COMPARISON else precedence)
    text = f"{first} {symbol} {right._at_least(precedence + 1)}"
    return Term(text, precedence, common_shape(left.shape, right.shape))


def _argument(x: Operand | Sequence[Operand]) -> Term:
    if not isinstance(x, tuple | list):
        return as_term(x)  # type: ignore[arg-type]
    items = ", ".join(as_term(each).text for each in x)
    text = f"[{items}]" if isinstance(x, list) else f"({items},)" if len(x) == 1 else f"({items})"
    return Term(text, _Precedence.PRIMARY, ())


@functools.cache
def _parse(spelling: str) -> ast.expr:
    return ast.parse(spelling, mode="eval").body
