"""Bounds a value over the rows of a tile, for each column, without computing every element.

A mask such as `key <= position[query]` takes one comparison a key, with the least and the greatest position.
Where no rule applies, the tile is computed and reduced, so any value has bounds. A NaN has the bounds -inf
and inf, or bounds that are NaN.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from tritonexec.compiler import kernel as ir
from tritonexec.compiler.codegen import spelling
from tritonexec.compiler.codegen.emitter import Emitter
from tritonexec.compiler.kernel import Kernel, Ref
from tritonexec.ir.primitives.pointwise import is_widening
from tritonexec.ir.symbolic.expr import Var, variables_of
from tritonexec.ir.types import compute_dtype

_INDICES = (torch.int32, torch.int64)
_ORDERS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@dataclass(frozen=True)
class Interval:
    """Two Triton expressions. Those of a half type are float32."""

    low: str
    high: str


class Intervals:
    def __init__(self, kernel: Kernel, root: Ref, rows: Var, columns: Var) -> None:
        self.body, self.root, self.rows = kernel.body, root, rows
        self.uses: dict[Ref, set[Var]] = {}  # The loop variables that each value depends on.
        for ref in kernel.behind([root]):
            own = set(variables_of(Var, *self.body[ref].expressions))
            self.uses[ref] = own.union(*(self.uses[each] for each in self.body[ref].operands))
        self.is_derived = {root: False}  # For each value that needs bounds, whether a rule gives them.
        for ref in reversed(self.uses):
            if ref in self.is_derived and {rows, columns} <= self.uses[ref] and self._has_rule(ref):
                self.is_derived |= dict.fromkeys(self.body[ref].operands, False) | {ref: True}
        self.whole_tiles = [
            ref
            for ref, derived in self.is_derived.items()
            if not derived and {rows, columns} <= self.uses[ref]
        ]

    def emit(self, out: Emitter) -> Interval:
        """The root's bounds. `out` has bound the rows along the first axis of a tile."""
        found: dict[Ref, Interval] = {}
        for ref in sorted(self.is_derived):
            if self.is_derived[ref]:
                low, high = self._derive(out, ref, [found[each] for each in self.body[ref].operands])
            else:
                low, high = self._reduce(out, ref)
            found[ref] = Interval(*((low, high) if low == high else _named(out, low, high)))
        return found[self.root]

    def _has_rule(self, ref: Ref) -> bool:
        step = self.body[ref]
        if not isinstance(step, ir.Apply | ir.Convert | ir.Choose):
            return False
        source = self.body[step.operands[-1]].dtype
        if isinstance(step, ir.Choose):
            return self.rows not in variables_of(Var, *step.expressions) and len(step.operands) == 2
        if isinstance(step, ir.Convert):
            keeps_order = (
                step.dtype.is_floating_point or source == torch.bool or is_widening(source, step.dtype)
            )
            return keeps_order and not step.bitwise
        match step.function:
            case "add" | "sub" if source in _INDICES:
                return any(self.rows not in self.uses[each] for each in step.operands)
            case "add" | "sub":
                return source.is_floating_point
            case "mul":
                return source.is_floating_point and self._factor(step) is not None
            case "bitwise_and" | "bitwise_or" | "bitwise_not":
                return source == torch.bool
        return step.function == "where" or (
            step.function in (*_ORDERS, "eq", "ne", "abs") and source in _INDICES
        )

    def _factor(self, product: ir.Apply) -> float | None:
        """The operand that is a finite number other than zero."""
        operands = (self.body[each] for each in product.operands)
        numbers = (float(each.spelling) for each in operands if isinstance(each, ir.Literal))
        return next((each for each in numbers if 0 < abs(each) < math.inf), None)

    def _reduce(self, out: Emitter, ref: Ref) -> tuple[str, str]:
        dtype = self.body[ref].dtype
        term = out.value(ref)
        x = low = high = spelling.cast(term.text, dtype, _bound_dtype(dtype))
        if not term.shape or term.shape[0] == "1":
            return x, x
        if dtype == torch.bool:
            low = high = f"{x}.to(tl.int32)"
        elif dtype.is_floating_point:
            low, high = (f'tl.where({x} == {x}, {x}, float("{end}"))' for end in ("-inf", "inf"))
        back = " != 0" if dtype == torch.bool else f".to({spelling.type_name(_bound_dtype(dtype))})"
        return f"tl.min({low}, 0, keep_dims=True){back}", f"tl.max({high}, 0, keep_dims=True){back}"

    def _derive(self, out: Emitter, ref: Ref, operands: list[Interval]) -> tuple[str, str]:
        step, a, b = self.body[ref], operands[0], operands[-1]
        if isinstance(step, ir.Convert):
            source = _bound_dtype(self.body[step.operands[0]].dtype)
            low, high = (spelling.cast(each, source, step.dtype) for each in (a.low, a.high))
            wide = _bound_dtype(step.dtype)
            return spelling.cast(low, step.dtype, wide), spelling.cast(high, step.dtype, wide)
        if isinstance(step, ir.Choose):
            test = out.conjunction(out.conditions(step.guards))
            if test is None:
                return a.low, a.high
            return f"tl.where({test}, {a.low}, {b.low})", f"tl.where({test}, {a.high}, {b.high})"
        assert isinstance(step, ir.Apply)
        match step.function:
            case "where":
                return _either(a, operands[1], b, step.dtype)
            case "add":
                return _unless_wrapped(out, f"{a.low} + {b.low}", f"{a.high} + {b.high}", step.dtype)
            case "sub":
                return _unless_wrapped(out, f"{a.low} - {b.high}", f"{a.high} - {b.low}", step.dtype)
            case "mul":
                low, high = f"{a.low} * {b.low}", f"{a.high} * {b.high}"
                return (low, high) if (self._factor(step) or 0) > 0 else (high, low)
            case "abs":  # The least integer is its own absolute value.
                low = f"tl.maximum(tl.maximum({a.low}, -{a.high}), 0)"
                high = f"tl.maximum(-{a.low}, {a.high})"
                return _widest_unless(f"{a.low} > {_limits(step.dtype).low}", low, high, step.dtype)
            case "bitwise_and":
                return f"{a.low} & {b.low}", f"{a.high} & {b.high}"
            case "bitwise_or":
                return f"{a.low} | {b.low}", f"{a.high} | {b.high}"
            case "bitwise_not":
                return f"{a.high} == 0", f"{a.low} == 0"
            case "eq" | "ne":
                always = f"({a.low} == {b.high}) & ({a.high} == {b.low})"
                ever = f"({a.low} <= {b.high}) & ({a.high} >= {b.low})"
                return (always, ever) if step.function == "eq" else (f"({ever}) == 0", f"({always}) == 0")
        order = _ORDERS[step.function]
        low, high = f"{a.high} {order} {b.low}", f"{a.low} {order} {b.high}"
        return (low, high) if "<" in order else (high, low)


def _bound_dtype(dtype: torch.dtype) -> torch.dtype:
    return compute_dtype(dtype) if dtype.is_floating_point else dtype


def _named(out: Emitter, low: str, high: str) -> tuple[str, str]:
    return out.let("low", low).text, out.let("high", high).text


def _limits(dtype: torch.dtype) -> Interval:
    return Interval(
        *(spelling.literal(str(end), dtype) for end in (torch.iinfo(dtype).min, torch.iinfo(dtype).max))
    )


def _widest_unless(holds: str, low: str, high: str, dtype: torch.dtype) -> tuple[str, str]:
    return (
        f"tl.where({holds}, {low}, {_limits(dtype).low})",
        f"tl.where({holds}, {high}, {_limits(dtype).high})",
    )


def _unless_wrapped(out: Emitter, low: str, high: str, dtype: torch.dtype) -> tuple[str, str]:
    """If one operand of an integer sum is exact, the bounds cross where only one of them overflows."""
    if dtype.is_floating_point:
        return low, high
    low, high = _named(out, low, high)
    return _widest_unless(f"{low} <= {high}", low, high, dtype)


def _either(test: Interval, a: Interval, b: Interval, dtype: torch.dtype) -> tuple[str, str]:
    def bound(x: str, y: str, extreme: str, on_bool: str) -> str:
        keep_nan = ", tl.PropagateNan.ALL" * dtype.is_floating_point
        both = f"{x} {on_bool} {y}" if dtype == torch.bool else f"tl.{extreme}({x}, {y}{keep_nan})"
        return f"tl.where({test.low}, {x}, tl.where({test.high}, {both}, {y}))"

    return bound(a.low, b.low, "minimum", "&"), bound(a.high, b.high, "maximum", "|")
