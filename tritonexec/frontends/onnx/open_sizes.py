"""What an op needs of open sizes.

ONNX does not declare that two open sizes are equal, or that one is at most 512. An op that needs such a
fact raises `Narrowing`, and the import starts again with the fact written into the inputs' shapes. Where no
shapes can express the fact, it raises `NeedsSizes`.

A size that depends on values has no fallback for the calls that a bound would rule out, so it is never given
one. It may only turn out to equal another size, which a run then checks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from itertools import zip_longest

from tritonexec.builder import GraphBuilder, Value
from tritonexec.builder.measuring import assume
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic import guards
from tritonexec.ir.symbolic.algebra import at_most, below, exact_div, maximum, substitute
from tritonexec.ir.symbolic.expr import Dim, Expr, Index, Symbol, lower, upper, variables, variables_of

_LARGEST = 1 << 63

importing: ContextVar[GraphBuilder] = ContextVar("importing")


def measured(*sizes: Dim) -> list[Symbol]:
    """The symbols in `sizes` that depend on values, in the order in which they are measured."""
    names = g._scope.names if (g := importing.get(None)) else []
    found = (each for each in variables_of(Symbol, *sizes) if each.name in names)
    return sorted(found, key=lambda each: names.index(each.name))


class Narrowing(Exception):
    """An op needs `symbol` to be `replacement`: another size, or itself with narrower bounds."""

    def __init__(self, symbol: Symbol, replacement: Dim) -> None:
        self.symbol, self.replacement = symbol, replacement
        self.is_measured = bool(measured(symbol))
        names = importing.get()._scope.names if self.is_measured else [symbol.name]
        self.earlier = names[: names.index(symbol.name)]  # The sizes that are measured before it.

    def admits(self, sizes: Mapping[str, int]) -> bool:
        """Whether `sizes` agree with it, as far as they go."""
        if (size := sizes.get(self.symbol.name)) is None:
            return True
        expected = substitute(
            self.replacement, {each: sizes[each.name] for each in self.symbols if each.name in sizes}
        )
        return lower(self.replacement) <= size <= upper(self.replacement) and size == expected

    @property
    def symbols(self) -> list[Symbol]:
        return variables_of(Symbol, self.symbol, self.replacement)


class NeedsSizes(Exception):
    """No single graph serves all sizes. Its arguments, if any, are the sizes whose values are needed."""


def exact(size: Dim) -> int:
    if isinstance(size, Expr):
        raise NeedsSizes(size)
    return size


def decide(provably: bool, provably_not: bool) -> bool:
    if provably == provably_not:
        raise NeedsSizes
    return provably


def is_negative(x: Dim) -> bool:
    return decide(upper(x) < 0, lower(x) >= 0)


def same(a: Dim, b: Dim, what: str = "sizes") -> Dim:
    if a == b:
        return a
    require(isinstance(a - b, Expr), f"{what} must agree, got {a} and {b}")
    _narrow_range(a - b, lambda gap: gap == 0, lambda gap: below(gap, 0) or below(0, gap))
    for symbol, solution in _solutions(a - b):
        raise Narrowing(symbol, solution)
    raise NeedsSizes(a - b)


def same_shape(a: Index, b: Index) -> Index:
    what = f"the shapes {list(a)} and {list(b)}"
    require(len(a) == len(b), f"{what} differ in rank")
    return a if a == b else tuple(same(x, y, f"the sizes in {what}") for x, y in zip(a, b))


def fitted(x: Value, shape: Index) -> Value:
    """`x`, which must have `shape`. Where no rewriting of measured sizes shows that, a run checks it."""
    try:
        same_shape(x.shape, shape)
    except NeedsSizes as need:
        if not measured(*need.args):
            raise
        for mine, wanted in zip(x.shape, shape):
            if mine != wanted:
                assume(x.builder, ("==", guards.of_dim(mine), guards.of_dim(wanted)))
    return x.reshape(shape)


def is_within(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` provably holds. If bounds on a size would make it so, they are imposed."""
    if not at_most(a, b):
        _narrow_range(b - a, lambda room: at_most(0, room), lambda room: below(room, 0))
    return at_most(a, b)


def require_within(a: Dim, b: Dim, problem: str) -> None:
    require(not below(b, a), problem)
    if not is_within(a, b):
        if not measured(a - b):
            raise NeedsSizes(a - b)
        assume(importing.get(), ("<=", guards.of_dim(a), guards.of_dim(b)))


def divided(a: Dim, b: Dim, problem: str) -> Dim:
    quotient = exact_div(a, b)
    if quotient is None and measured(a, b):
        assume(importing.get(), ("==", guards.of_dim(a % maximum(b, 1)), 0))
        return a // maximum(b, 1)
    if quotient is None:
        require(isinstance(a, Expr) or isinstance(b, Expr), problem)
        raise NeedsSizes(a, b)
    return quotient


def broadcast_shape(*shapes: Index) -> Index:
    """An open size is taken to equal the size it meets. A call in which it is 1 gets a graph of its own."""
    result: list[Dim] = []
    for sizes in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        distinct = [size for size in dict.fromkeys(sizes) if size != 1] or [1]
        if len(distinct) > 1:
            for size in distinct:
                if isinstance(size, Expr) and size.hi <= 1:
                    same(size, 1)
            same(
                distinct[0], distinct[1], f"to broadcast {' with '.join(str(list(s)) for s in shapes)}, sizes"
            )
        result.append(distinct[0])
    return tuple(reversed(result))


def _narrow_range(x: Dim, holds: Callable[[Dim], bool], fails: Callable[[Dim], bool]) -> None:
    """Looks for a bound on one symbol, on one side of which `holds(x)`, and on the other `fails(x)`."""
    for symbol in () if measured(x) else variables_of(Symbol, x):

        def between(lo: int, hi: float, symbol: Symbol = symbol) -> Dim:
            return substitute(x, {symbol: _ranging(symbol, lo, hi)})

        lo, hi, top = symbol.lo, symbol.hi, min(symbol.hi, _LARGEST)
        least = _first(lo, top, lambda n: holds(between(n, hi)))  # noqa: B023
        if lo < least <= top and fails(between(lo, least - 1)):
            raise Narrowing(symbol, _ranging(symbol, least, hi))
        most = _first(lo, top, lambda n: not holds(between(lo, n))) - 1  # noqa: B023
        if max(lo, 1) <= most < top and fails(between(most + 1, hi)):
            raise Narrowing(symbol, _ranging(symbol, lo, most))


def _ranging(symbol: Symbol, lo: int, hi: float) -> Dim:
    return lo if lo == hi else Symbol(symbol.name, lo, hi)


def _first(lo: int, hi: int, test: Callable[[int], bool]) -> int:
    """The least number up to `hi` that passes a test which all larger ones pass too, or else `hi + 1`."""
    hi += 1
    while lo < hi:
        middle = (lo + hi) // 2
        lo, hi = (lo, middle) if test(middle) else (middle + 1, hi)
    return lo


def _solutions(gap: Dim) -> Iterator[tuple[Symbol, Dim]]:
    """Ways to make `gap` zero by writing one symbol in terms of the others."""
    for symbol in measured(gap)[-1:] or reversed(variables_of(Symbol, gap)):
        rest = substitute(gap, {symbol: 0})
        slope = substitute(gap, {symbol: 1}) - rest
        solution = exact_div(-rest, slope) if gap == rest + slope * symbol else None
        if solution is None or solution == 0 or symbol in variables(solution):
            continue
        if 0 <= lower(solution) <= symbol.hi or (measured(symbol) and upper(solution) >= 0):
            yield symbol, solution
