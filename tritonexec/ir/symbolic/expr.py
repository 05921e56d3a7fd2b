"""Integer expressions with ranges. They serve as both dimensions and tensor indices.

An expression is a polynomial over atoms: size symbols, loop variables, and the floor-div, mod,
min and max terms that `algebra` could not remove. Expressions are canonical and interned, so equal
ones are identical, and one that is constant is a plain `int`.
"""

from __future__ import annotations

import math
import threading
import weakref
import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

if TYPE_CHECKING:
    Bound: TypeAlias = Any  # An int, or an infinity.

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_intern_lock = threading.RLock()


class Expr:
    """A non-constant integer expression whose value lies in `[lo, hi]`."""

    args: tuple[Any, ...]
    lo: Bound
    hi: Bound
    variables: frozenset[Variable]
    order: tuple[int, str, int]  # A sort key that is the same in every process.

    def __new__(cls, *args: Any) -> Self:
        with _intern_lock:
            self = _interned.get((cls, *args))
            if self is None:
                self = object.__new__(cls)
                self.args = args
                self._initialise()
                _interned[(cls, *args)] = self
        return self

    def _initialise(self) -> None:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args

    def __add__(self, other: Dim) -> Dim:
        return algebra.add(self, other) if isinstance(other, Dim) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return algebra.multiply(self, other) if isinstance(other, Dim) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return algebra.multiply(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return algebra.add(self, -other) if isinstance(other, Dim) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return other + -self

    def __floordiv__(self, other: Dim) -> Dim:
        return algebra.floor_div(self, other) if isinstance(other, Dim) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return algebra.floor_div(other, self) if isinstance(other, Dim) else NotImplemented

    def __mod__(self, other: Dim) -> Dim:
        return algebra.mod(self, other) if isinstance(other, Dim) else NotImplemented

    def __rmod__(self, other: Dim) -> Dim:
        return algebra.mod(other, self) if isinstance(other, Dim) else NotImplemented


Dim: TypeAlias = int | Expr
Index: TypeAlias = tuple[Dim, ...]


class Atom(Expr):
    """A factor that polynomials treat as a variable."""


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = Mapping[Monomial, int]


class Variable(Atom):
    name: str

    def __repr__(self) -> str:
        return self.name


class Symbol(Variable):
    """A size that is known only when the graph is called."""

    def __new__(cls, name: str, lo: int = 0, hi: Bound = math.inf) -> Self:
        return super().__new__(cls, name, lo, hi)

    def _initialise(self) -> None:
        self.name, self.lo, self.hi = self.args
        self.variables = frozenset([self])
        self.order = (1, self.name, 0)


class Var(Variable):
    """A loop variable in `[0, extent)`."""

    extent: Dim

    def __new__(cls, name: str, extent: Dim) -> Self:
        return super().__new__(cls, name, extent)

    def _initialise(self) -> None:
        self.name, self.extent = self.args
        self.lo, self.hi = 0, max(upper(self.extent) - 1, 0)
        self.variables = frozenset([self])
        self.order = (0, self.name, _digest(self.extent))


class BinaryOp(Atom):
    left: Dim
    right: Dim
    template: str

    def _initialise(self) -> None:
        self.left, self.right = self.args
        self.lo, self.hi = self._range()
        self.variables = variables(self.left) | variables(self.right)
        self.order = (0, "~" + self.template, hash((_digest(self.left), _digest(self.right))))

    def _range(self) -> tuple[Bound, Bound]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.template.format(*(f"({x})" if isinstance(x, Sum) else x for x in self.args))


class FloorDiv(BinaryOp):
    """Rounds down. The divisor is positive."""

    template = "({} // {})"

    def _range(self) -> tuple[Bound, Bound]:
        divisors = max(lower(self.right), 1), max(upper(self.right), 1)
        corners = [_floor_div(x, d) for x in (lower(self.left), upper(self.left)) for d in divisors]
        return min(corners), max(corners)


class Mod(BinaryOp):
    """Never negative. The divisor is positive."""

    template = "({} % {})"

    def _range(self) -> tuple[Bound, Bound]:
        limit = max(upper(self.right) - 1, 0)
        return 0, min(limit, upper(self.left)) if lower(self.left) >= 0 else limit


class Min(BinaryOp):
    template = "min({}, {})"

    def _range(self) -> tuple[Bound, Bound]:
        return min(map(lower, self.args)), min(map(upper, self.args))


class Max(BinaryOp):
    template = "max({}, {})"

    def _range(self) -> tuple[Bound, Bound]:
        return max(map(lower, self.args)), max(map(upper, self.args))


class Sum(Expr):
    """A polynomial. Its arguments are sorted `(monomial, coefficient)` pairs."""

    def _initialise(self) -> None:
        self.lo = self.hi = 0
        for monomial, coefficient in self.args:
            lo = hi = coefficient
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in (lo, hi) for b in (atom.lo, atom.hi)]
                lo, hi = min(corners), max(corners)
            self.lo, self.hi = self.lo + lo, self.hi + hi
        self.variables = frozenset().union(*(atom.variables for m, _ in self.args for atom in m))
        self.order = (2, "", hash(tuple((tuple(map(_digest, m)), c) for m, c in self.args)))

    def __repr__(self) -> str:
        return format_terms([([repr(atom) for atom in m], c) for m, c in self.args])


def format_terms(products: list[tuple[list[str], int]]) -> str:
    """`[(["i"], 4), ([], -1)]` reads `i * 4 - 1`."""
    text = ""
    for factors, coefficient in sorted(products, key=lambda product: product[1] < 0):
        scale = [] if abs(coefficient) == 1 and factors else [str(abs(coefficient))]
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + " * ".join([*factors, *scale])
    return text


def terms(x: Dim) -> dict[Monomial, int]:
    if isinstance(x, Atom):
        return {(x,): 1}
    if isinstance(x, Expr):
        return dict(x.args)
    return {(): x} if x else {}


def from_terms(polynomial: Terms) -> Dim:
    items = [(monomial, coefficient) for monomial, coefficient in polynomial.items() if coefficient]
    if not items:
        return 0
    if len(items) == 1:
        monomial, coefficient = items[0]
        if not monomial:
            return coefficient
        if len(monomial) == 1 and coefficient == 1:
            return monomial[0]
    return Sum(*sorted(items, key=lambda item: (not item[0], [atom.order for atom in item[0]])))


def lower(x: Dim) -> Bound:
    return x.lo if isinstance(x, Expr) else x


def upper(x: Dim) -> Bound:
    return x.hi if isinstance(x, Expr) else x


def variables(x: Dim) -> frozenset[Variable]:
    return x.variables if isinstance(x, Expr) else frozenset()


V = TypeVar("V", bound=Variable)


def variables_of(kind: type[V], *expressions: Dim) -> list[V]:
    """The symbols or loop variables in `expressions`, in a stable order."""
    found = {each for x in expressions for each in variables(x) if isinstance(each, kind)}
    return sorted(found, key=lambda each: each.order)


def _digest(x: Dim) -> int:
    return hash((zlib.crc32(x.order[1].encode(errors="replace")), x.order[2])) if isinstance(x, Expr) else x


def _floor_div(x: Bound, divisor: Bound) -> Bound:
    if abs(x) == math.inf:
        return x
    return -(x < 0) if divisor == math.inf else x // divisor


# Imported last, since the operators above and the rules there need each other.
from tritonexec.ir.symbolic import algebra  # noqa: E402
