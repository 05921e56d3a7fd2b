"""Writes the lines of a kernel and its index arithmetic, reusing what an open scope has computed."""

from __future__ import annotations

import keyword
from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from tritonexec.compiler.codegen.settings import MAX_BLOCK, divides
from tritonexec.ir.symbolic.algebra import exact_div, is_size, substitute
from tritonexec.ir.symbolic.expr import (
    BinaryOp,
    Dim,
    Expr,
    FloorDiv,
    Max,
    Min,
    Sum,
    Symbol,
    Var,
    format_terms,
    from_terms,
    lower,
    terms,
    upper,
)
from tritonexec.ir.symbolic.indices import Condition, at_least, less

# For each axis the name of its block, or "1" where the value is broadcast. A scalar has ().
Shape: TypeAlias = tuple[str, ...]

_LONG_SUM = 4  # A sum of more sizes than this gets a name.
_TERMS_PER_LINE = 16  # Triton's frontend recurses once for each term of a sum.
_NARROW_LIMIT = (1 << 31) - 2 * MAX_BLOCK  # Leaves room for the last block's overhang.
# Python's and Triton's names that a kernel uses, and the variables of the templates' loops.
_RESERVED = (
    *keyword.kwlist,
    "float",
    "range",
    "triton",
    "tl",
    "libdevice",
    "step",
    "phase",
    "tile",
    "channel",
)


@dataclass(frozen=True)
class Term:
    """A Triton expression and its shape."""

    text: str
    shape: Shape = ()

    def __str__(self) -> str:
        return self.text

    @property
    def operand(self) -> str:
        return f"({self.text})" if " " in self.text or self.text.startswith("-") else self.text


_Products: TypeAlias = list[tuple[list[Term], int]]  # The factors and the coefficient of each.


def common_shape(*terms: Term | None) -> Shape:
    shapes = [term.shape for term in terms if term is not None and term.shape]
    return tuple(
        next((block for block in blocks if block != "1"), "1") for blocks in zip(*shapes, strict=True)
    )


def shape_text(shape: Shape) -> str:
    return f"({', '.join(shape)}{',' * (len(shape) == 1)})"


def arguments(*values: object) -> str:
    return ", ".join(str(value) for value in values if value is not None)


def broadcast(term: Term, shape: Shape) -> Term:
    return term if term.shape == shape else Term(f"tl.broadcast_to({term}, {shape_text(shape)})", shape)


class Writer:
    def __init__(self, wide: bool) -> None:
        self.wide = wide  # Whether indices have 64 bits.
        self.needs_wide = False
        self.lines: list[str] = []
        self.constants: dict[str, int] = {}
        self.sizes: dict[Symbol, str] = {}
        self.known: ChainMap[Hashable, Term] = ChainMap()
        self._replaced: dict[Var, Dim] = {}
        self._memo: dict[Expr, Dim] = {}
        self._long_sums: list[Dim] = []
        self._uses_of_name: Counter[str] = Counter()
        self._depth = 1
        self.taken_names = set(_RESERVED)

    @property
    def index_type(self) -> str:
        return "tl.int64" if self.wide else "tl.int32"

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def name(self, stem: str) -> str:
        """A fresh name. Triton would take a reused one for a value carried round a loop."""
        while True:
            uses = self._uses_of_name[stem]
            self._uses_of_name[stem] += 1
            name = f"i{uses}" if stem == "i" else f"{stem}_{uses}" if uses else stem
            if name not in self.taken_names:
                self.taken_names.add(name)
                return name

    def let(self, stem: str, text: str, shape: Shape = ()) -> Term:
        name = self.name(stem)
        self.line(f"{name} = {text}")
        return Term(name, shape)

    @contextmanager
    def scope(self, header: str | None = None) -> Iterator[None]:
        """What is bound or computed inside is forgotten after. With a header, it is an indented block."""
        saved = self.known, self._replaced, self._memo, self._depth
        if header is not None:
            self.line(header)
            self._depth += 1
        self.known = self.known.new_child()
        yield
        self.known, self._replaced, self._memo, self._depth = saved

    # Loop variables

    def program(self, extent: Dim) -> Var:
        """The program's number, as a variable."""
        var = Var("program", extent)
        self.known[var] = self.let("program", f"tl.program_id(0){'.to(tl.int64)' * self.wide}")
        return var

    def lanes(self, shape: Shape) -> Term:
        """0, 1, 2, ... along the one block in `shape`."""
        (block,) = (each for each in shape if each != "1")
        spread = f"[{', '.join('None' if each == '1' else ':' for each in shape)}]" if len(shape) > 1 else ""
        return Term(f"tl.arange(0, {block}){'.to(tl.int64)' * self.wide}{spread}", shape)

    def tile(self, var: Var, start: Dim | str, shape: Shape, masked: bool = True) -> Term:
        """Binds `var` to a block of values from `start`. Lanes past its extent are masked from here on."""
        (block,) = (each for each in shape if each != "1")
        first = start if isinstance(start, str) else self.index(start).text
        self.note_range(var)
        self.known[var, "start"] = Term(first)
        self.known[var] = lanes = self.let(
            var.name, f"{first} + " * (first != "0") + self.lanes(shape).text, shape
        )
        if masked and not divides(self.constants[block], var.extent):
            self.known[block] = self.let(f"{var.name}_in_range", f"{lanes} < {self.index(var.extent)}", shape)
        return lanes

    def replace(self, values: Mapping[Var, Dim]) -> None:
        """Reads these variables as these expressions, until the scope ends."""
        self._replaced, self._memo = {**self._replaced, **values}, {}

    def resolve(self, x: Dim) -> Dim:
        return substitute(x, self._replaced, self._memo)

    # Indices and masks

    def index(self, x: Dim) -> Term:
        return self._spell(self.resolve(x))

    def bound(self, x: Dim) -> str:
        """The end of a loop. Triton takes a literal from 2**31 up for unsigned, but compares it signed."""
        return f"tl.cast({self.index(x)}, tl.int64)" if self.wide else self.index(x).text

    def conditions(self, guards: Sequence[Condition]) -> list[Term]:
        terms = []
        for guard in guards:
            test = (less if guard.is_below else at_least)(self.resolve(guard.value), guard.bound)
            if test is False:
                terms.append(Term("tl.full((), 0, tl.int1)"))
            elif test is not True:
                if test not in self.known:
                    value, bound = self._spell(test.value), self._spell(test.bound)
                    text = f"{value} {'<' if test.is_below else '>='} {bound}"
                    self.known[test] = self.let("inside", text, common_shape(value, bound))
                terms.append(self.known[test])
        return terms

    def mask(self, shape: Shape, conditions: Sequence[Term] = ()) -> Term | None:
        """Where a value of this shape is within the loops, and the conditions hold."""
        shape = common_shape(Term("", shape), *conditions)
        parts = tuple(
            dict.fromkeys([*(self.known[each] for each in shape if each in self.known), *conditions])
        )
        return self.conjunction(parts)

    def conjunction(self, parts: Sequence[Term]) -> Term | None:
        key = tuple(parts)
        if len(key) > 1 and key not in self.known:
            self.known[key] = self.let("mask", " & ".join(map(str, key)), common_shape(*key))
        return self.known[key] if len(key) > 1 else key[0] if key else None

    def note_range(self, x: Dim) -> None:
        """Asks for 64-bit indices if `x` may not fit in 32."""
        self.needs_wide |= max(-lower(x), upper(x)) > _NARROW_LIMIT

    def _spell(self, x: Dim) -> Term:
        self.note_range(x)
        if isinstance(x, int):
            return Term(str(x))
        if isinstance(x, Symbol):
            return Term(self.sizes.setdefault(x, f"size{len(self.sizes)}"))
        if isinstance(x, Sum):
            sizes = from_terms({m: scale for m, scale in x.args if m and all(map(is_size, m))})
            if len(terms(sizes)) <= _LONG_SUM:
                return self._total(self._products(x))
            return self._total([*self._products(x - sizes), *self._long_sum(sizes)])
        if isinstance(x, BinaryOp) and x not in self.known:
            self.known[x] = self._spell_binary(x)
        return self.known[x]

    def _products(self, x: Dim) -> _Products:
        return [([self._spell(atom) for atom in monomial], scale) for monomial, scale in terms(x).items()]

    def _total(self, products: _Products) -> Term:
        self.needs_wide |= any(abs(scale) > _NARROW_LIMIT for _, scale in products)
        text = format_terms([([each.text for each in factors], scale) for factors, scale in products])
        return Term(text, common_shape(*(each for factors, _ in products for each in factors)))

    def _long_sum(self, sizes: Dim) -> _Products:
        """Builds on a recent sum, so each piece of a concatenation adds one term to the start of the last."""
        recent = [each for each in self._long_sums[-2:] if each in self.known]
        for base in recent:
            if (factor := exact_div(sizes, base)) is not None:
                return [([self.known[base], *factors], scale) for factors, scale in self._products(factor)]
        start = min([0, *recent], key=lambda base: len(terms(sizes - base)))
        named: _Products = [([self.known[start]], 1)] if start != 0 else []
        self.note_range(sizes)
        rest = self._products(sizes - start)
        for first in range(0, len(rest), _TERMS_PER_LINE):
            self.known[sizes] = self.let(
                "offset", self._total(named + rest[first : first + _TERMS_PER_LINE]).text
            )
            named = [([self.known[sizes]], 1)]
        self._long_sums.append(sizes)
        return [([self.known[sizes]], 1)]

    def _spell_binary(self, x: BinaryOp) -> Term:
        if isinstance(x, Min | Max):
            left, right = self._spell(x.left), self._spell(x.right)
            text = f"tl.{'minimum' if isinstance(x, Min) else 'maximum'}({left}, {right})"
            return self.let("i", text, common_shape(left, right))
        # Triton's `//` and `%` truncate, and its compiler takes a contiguous dividend to be non-negative.
        # Adding a multiple of the divisor cures both, and keeps the accesses that use the result vectorised.
        multiple = 0 if at_least(x.left, 0) is True else max(-(lower(x.left) // max(lower(x.right), 1)), 0)
        left, right = self._spell(x.left + multiple * x.right), self._spell(x.right)
        if isinstance(x, FloorDiv):
            text = f"{left.operand} // {right.operand}" + f" - {multiple}" * bool(multiple)
        else:
            text = f"{left.operand} % {right.operand}"
        return self.let("i", text, common_shape(left, right))
