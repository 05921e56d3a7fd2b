"""Arithmetic on expressions, with the rules that remove floor-div and mod.

Every rule is exact for all values in the variables' ranges. Divisors are positive.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from tritonexec.ir.symbolic.expr import (
    Atom,
    BinaryOp,
    Dim,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mod,
    Monomial,
    Sum,
    Terms,
    Var,
    Variable,
    from_terms,
    lower,
    terms,
    upper,
    variables,
)

_cached = functools.lru_cache(maxsize=1 << 14)


@_cached
def add(a: Dim, b: Dim) -> Dim:
    return _join_digits(_combine(terms(a), terms(b)))


@_cached
def multiply(a: Dim, b: Dim) -> Dim:
    return from_terms(_product(terms(a), terms(b)))


@_cached
def floor_div(a: Dim, b: Dim) -> Dim:
    if b == 1:
        return a
    if isinstance(b, int) and (isinstance(a, int) or b <= 0):
        return a // b if isinstance(a, int) else floor_div(-a, -b) if b else 0
    quotient, rest = _divide(a, b)
    if (constant := _constant_quotient(rest, b)) is not None:
        return quotient + constant
    for _, high, _, remaining in _digit_splits(rest, b):
        return quotient + high // remaining
    for atom in _unit_atoms(rest):
        offset = rest - atom
        if isinstance(atom, FloorDiv) and isinstance(offset, int):
            return quotient + (atom.left + offset * atom.right) // (atom.right * b)
        if isinstance(atom, Mod) and offset == 0 and (count := exact_div(atom.right, b)) is not None:
            return quotient + atom.left // b % count
    return quotient + FloorDiv(rest, b)


@_cached
def mod(a: Dim, b: Dim) -> Dim:
    if b == 1 or (isinstance(b, Expr) and b.hi == 1):
        return 0
    if isinstance(b, int) and (isinstance(a, int) or b <= 0):
        return a % b if isinstance(a, int) else -mod(-a, -b) if b else 0
    _, rest = _divide(a, b)
    if (constant := _constant_quotient(rest, b)) is not None:
        return rest - constant * b
    for atom in _unit_atoms(rest):
        if isinstance(atom, Mod) and exact_div(atom.right, b) is not None:
            return (rest - atom + atom.left) % b
    for base, high, low, remaining in _digit_splits(rest, b):
        return high % remaining * base + low
    return Mod(rest, b)


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else Min(*sorted((a, b), key=_operand_order))


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else Max(*sorted((a, b), key=_operand_order))


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def exact_div(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, where `b` provably divides `a`."""
    if b == 0:
        return None
    quotient, rest = _divide(a, b)
    return quotient if rest == 0 else None


def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` is provable. False means "unknown", not "greater"."""
    if upper(a) <= lower(b):
        return True
    return lower(a) <= upper(b) and _never_positive(from_terms(_combine(terms(a), terms(b), -1)))


def below(a: Dim, b: Dim) -> bool:
    return at_most(a + 1, b)


def known_multiple(x: Dim) -> int:
    """An integer that divides every value of `x`; 0 for the constant 0."""
    return math.gcd(*terms(x).values())


def substitute(x: Dim, values: Mapping[Any, Dim], memo: dict[Expr, Dim] | None = None) -> Dim:
    """Replaces variables, and simplifies. Calls with the same `values` may share a `memo`."""
    if not isinstance(x, Expr) or x.variables.isdisjoint(values):
        return x
    if isinstance(x, Variable):
        return values[x]
    memo = {} if memo is None else memo
    if x not in memo:
        if isinstance(x, BinaryOp):
            memo[x] = _RULES[type(x)](substitute(x.left, values, memo), substitute(x.right, values, memo))
        else:
            # Adding the terms one by one is quadratic, so those that stay as they are go in at once.
            kept = {m: c for m, c in x.args if all(isinstance(a, Variable) and a not in values for a in m)}
            changed = (
                math.prod((substitute(atom, values, memo) for atom in monomial), start=coefficient)
                for monomial, coefficient in x.args
                if monomial not in kept
            )
            memo[x] = sum(changed) + from_terms(kept)
    return memo[x]


def evaluate(x: Dim, values: Mapping[str, Any]) -> Any:
    """The value of `x`, given its variables by name as ints or as integer tensors."""
    if isinstance(x, Variable):
        return values[x.name]
    if isinstance(x, BinaryOp):
        a, b = evaluate(x.left, values), evaluate(x.right, values)
        if isinstance(x, Min | Max):
            return (a + b + (abs(a - b) if isinstance(x, Max) else -abs(a - b))) // 2
        if isinstance(b, int) and b == 0:  # Only a tensor with no elements divides by an empty size.
            return a * 0
        return a // b if isinstance(x, FloorDiv) else a % b
    if isinstance(x, Sum):
        return sum(math.prod((evaluate(atom, values) for atom in m), start=c) for m, c in x.args)
    return x


def is_size(x: Dim) -> bool:
    """Whether `x` is the same for every element of a tensor."""
    return not any(isinstance(each, Var) for each in variables(x))


_RULES: dict[type, Any] = {FloorDiv: floor_div, Mod: mod, Min: minimum, Max: maximum}


def _operand_order(x: Dim) -> tuple[Any, ...]:
    return x.order if isinstance(x, Expr) else (3,)


def _combine(a: Terms, b: Terms, scale: int = 1) -> dict[Monomial, int]:
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + scale * coefficient
    return {monomial: coefficient for monomial, coefficient in total.items() if coefficient}


def _product(a: Terms, b: Terms) -> dict[Monomial, int]:
    total: dict[Monomial, int] = {}
    for left, x in a.items():
        for right, y in b.items():
            monomial = tuple(sorted(left + right, key=lambda atom: atom.order))
            total[monomial] = total.get(monomial, 0) + x * y
    return total


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial` divided by `factors`, if it has them all."""
    if Counter(factors) - Counter(monomial):
        return None
    return tuple((Counter(monomial) - Counter(factors)).elements())


def _unit_atoms(x: Dim) -> list[Atom]:
    """The atoms that are terms of `x` by themselves, with the coefficient 1."""
    return [monomial[0] for monomial, scale in terms(x).items() if len(monomial) == 1 and scale == 1]


def _divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """`(q, r)` with `a == q * b + r`, moving into `q` whatever is plainly a multiple of `b`."""
    divisor, rest = terms(b), terms(a)
    lead = max(divisor, key=lambda monomial: (len(monomial), [atom.order for atom in reversed(monomial)]))
    quotient: dict[Monomial, int] = {}
    progress = True
    while progress:
        progress = False
        for monomial, coefficient in rest.items():
            factor = _without(monomial, lead) if lead else monomial
            if factor is None or coefficient % divisor[lead]:
                continue
            step = {factor: coefficient // divisor[lead]}
            rest, quotient = _combine(rest, _product(step, divisor), -1), _combine(quotient, step)
            progress = True
            break
    if len(divisor) > 1 and len(rest) > len(terms(a)):
        return 0, a
    if isinstance(b, int) and () in rest:
        carry, rest[()] = divmod(rest[()], b)
        quotient = _combine(quotient, {(): carry})
    return from_terms(quotient), from_terms(rest)


def _constant_quotient(x: Dim, b: Dim) -> int | None:
    """`x // b`, where that is one number for all values of `x`."""
    if isinstance(b, int):
        finite = lower(x) > -math.inf and upper(x) < math.inf
        return lower(x) // b if finite and lower(x) // b == upper(x) // b else None
    if x == 0:
        return 0
    return next((k for k in (0, -1) if at_most(k * b, x) and below(x, (k + 1) * b)), None)


def _digit_splits(x: Dim, b: Dim) -> Iterator[tuple[Dim, Dim, Dim, Dim]]:
    """Ways to write `x` as `high * base + low`, where `0 <= low < base` and `b == remaining * base`."""
    strides: dict[Monomial, dict[Monomial, int]] = {}
    for monomial, coefficient in terms(x).items():
        loops = tuple(atom for atom in monomial if not is_size(atom))
        strides.setdefault(loops, {})[tuple(filter(is_size, monomial))] = coefficient
    bases: list[Dim] = []
    for stride in map(from_terms, strides.values()):
        bases += [stride, math.gcd(known_multiple(stride), known_multiple(b))]
    for base in sorted(dict.fromkeys(bases), key=upper, reverse=True):
        if base in (1, b) or lower(base) < 0 or (remaining := exact_div(b, base)) is None:
            continue
        high, low = _divide(x, base)
        if high != 0 and _constant_quotient(low, base) == 0:
            yield base, high, low, remaining


def _join_digits(polynomial: dict[Monomial, int]) -> Dim:
    """Undoes a split into digits: `x // n * n + x % n` is `x`, and likewise under an outer mod."""
    remainders = [(atom, monomial) for monomial in polynomial for atom in monomial if isinstance(atom, Mod)]
    for low, monomial in remainders:
        scale = {_without(monomial, (low,)) or (): polynomial[monomial]}
        quotient = low.left // low.right
        joins: list[tuple[Dim, Mod | None]] = [(quotient, None)]
        joins += [(high, high) for high, _ in remainders if high is not low]
        for high, outer in joins:
            wanted = _product(scale, terms(high * low.right))
            if not any(wanted) or any(polynomial.get(m) != c for m, c in wanted.items() if m):
                continue
            whole = low.left
            if outer is not None:
                if not terms(quotient).items() <= terms(outer.left).items():
                    continue
                whole = ((outer.left - quotient) * low.right + whole) % (low.right * outer.right)
            rest = _combine(_combine(polynomial, wanted, -1), {monomial: polynomial[monomial]}, -1)
            joined = _combine(rest, _product(scale, terms(whole)))
            return _join_digits(joined) if joined != polynomial else from_terms(joined)
    return from_terms(polynomial)


@_cached
def _never_positive(x: Dim) -> bool:
    if upper(x) <= 0 or isinstance(x, int):
        return upper(x) <= 0
    if not is_size(x):
        bound = _size_bound(x)
        return bound is not None and _never_positive(bound)
    for monomial, scale in terms(x).items():
        atom = monomial[0] if len(monomial) == 1 else None
        if not isinstance(atom, FloorDiv | Min | Max):
            continue
        rest = from_terms(_combine(terms(x), {monomial: -scale}))
        if isinstance(atom, FloorDiv) and isinstance(atom.right, int):
            slack = 0 if scale > 0 else atom.right - 1
            return _never_positive(rest * atom.right + scale * (atom.left - slack) - (atom.right - 1))
        if isinstance(atom, Min | Max):
            either = any if isinstance(atom, Min) == (scale > 0) else all
            return either(_never_positive(rest + scale * side) for side in atom.args)
    return _has_only_negative_terms(x)


def _has_only_negative_terms(x: Dim) -> bool:
    """Whether all terms of `x` are negative once each atom counts from its minimum. Proves `n <= n * m`."""
    shifted: Counter[Monomial] = Counter()
    for monomial, coefficient in terms(x).items():
        product: dict[Monomial, int] = {(): coefficient}
        for atom in monomial:
            if atom.lo == -math.inf:
                return False
            product = _product(product, {(atom,): 1, (): atom.lo})
        shifted.update(product)
    return all(coefficient <= 0 for coefficient in shifted.values())


@_cached
def _size_bound(x: Dim) -> Dim | None:
    """An upper bound of `x` in terms of sizes. Unlike a numeric range, it can prove `i < n`."""
    if is_size(x):
        return x
    if isinstance(x, Var):
        return x.extent - 1
    if isinstance(x, Mod) and is_size(x.right):
        return x.right - 1
    if isinstance(x, BinaryOp):
        left, right = _size_bound(x.left), _size_bound(x.right)
        if left is None or right is None or (isinstance(x, FloorDiv | Mod) and not is_size(x.right)):
            return None
        return _RULES[type(x)](left, right)
    sizes = {monomial: scale for monomial, scale in terms(x).items() if all(map(is_size, monomial))}
    total = from_terms(sizes)
    for monomial, coefficient in _combine(terms(x), sizes, -1).items():
        product: Dim = coefficient
        for atom in monomial:
            extreme = atom if is_size(atom) else _size_bound(atom) if coefficient > 0 else atom.lo
            if not isinstance(extreme, Dim) or (atom.lo < 0 and len(monomial) > 1):
                return None
            product *= extreme
        total += product
    return total
