"""Bounds a value over the rows of a tile, for each column, without computing every element.

A mask such as `key <= position[query]` takes one comparison a key, with the least and the greatest position.
Where no rule applies, the tile is computed and reduced, so any value has bounds. A NaN has the bounds -inf
and inf, or bounds that are NaN.
"""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import torch

from tritonexec.compiler import kernel as ir
from tritonexec.compiler.codegen import language as tl
from tritonexec.compiler.codegen import spelling
from tritonexec.compiler.codegen.emitter import Emitter
from tritonexec.compiler.codegen.terms import Term, name
from tritonexec.compiler.kernel import Kernel, Ref
from tritonexec.ir.primitives.pointwise import is_widening
from tritonexec.ir.symbolic.expr import Var, variables_of
from tritonexec.ir.types import compute_dtype

_INDICES = (torch.int32, torch.int64)
_ORDERS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}


class Interval(NamedTuple):
    """The bounds of a half type are float32."""

    low: Term
    high: Term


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
                bounds = self._derive(out, ref, [found[each] for each in self.body[ref].operands])
            else:
                bounds = self._reduce(out, ref)
            found[ref] = bounds if bounds.low.text == bounds.high.text else _named(out, bounds)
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

    def _reduce(self, out: Emitter, ref: Ref) -> Interval:
        dtype = self.body[ref].dtype
        x = low = high = spelling.cast(out.value(ref), dtype, _bound_dtype(dtype))
        if not x.shape or x.shape[0] == "1":
            return Interval(x, x)
        if dtype == torch.bool:
            low = high = x.to(tl.int32)
        elif dtype.is_floating_point:
            low, high = (tl.where(x == x, x, end) for end in (-math.inf, math.inf))
        ends = tl.min(low, 0, keep_dims=True), tl.max(high, 0, keep_dims=True)
        bound_type = spelling.type_name(_bound_dtype(dtype))
        return Interval(*(end != 0 if dtype == torch.bool else end.to(bound_type) for end in ends))

    def _derive(self, out: Emitter, ref: Ref, operands: list[Interval]) -> Interval:
        step, a, b = self.body[ref], operands[0], operands[-1]
        if isinstance(step, ir.Convert):
            source = _bound_dtype(self.body[step.operands[0]].dtype)
            rounded = (spelling.cast(end, source, step.dtype) for end in a)
            return Interval(*(spelling.cast(end, step.dtype, _bound_dtype(step.dtype)) for end in rounded))
        if isinstance(step, ir.Choose):
            test = out.conjunction(out.conditions(step.guards))
            return a if test is None else _where(test, a, b)
        assert isinstance(step, ir.Apply)
        match step.function:
            case "where":
                return _either(a, operands[1], b, step.dtype)
            case "add":
                return _unless_wrapped(out, Interval(a.low + b.low, a.high + b.high), step.dtype)
            case "sub":
                return _unless_wrapped(out, Interval(a.low - b.high, a.high - b.low), step.dtype)
            case "mul":
                low, high = a.low * b.low, a.high * b.high
                return Interval(low, high) if (self._factor(step) or 0) > 0 else Interval(high, low)
            case "abs":  # The least integer is its own absolute value.
                bounds = Interval(tl.maximum(tl.maximum(a.low, -a.high), 0), tl.maximum(-a.low, a.high))
                return _where(a.low > _limits(step.dtype).low, bounds, _limits(step.dtype))
            case "bitwise_and":
                return Interval(a.low & b.low, a.high & b.high)
            case "bitwise_or":
                return Interval(a.low | b.low, a.high | b.high)
            case "bitwise_not":
                return _negated(a)
            case "eq" | "ne":
                equal = Interval((a.low == b.high) & (a.high == b.low), (a.low <= b.high) & (a.high >= b.low))
                return equal if step.function == "eq" else _negated(equal)
        order = _ORDERS[step.function]
        low, high = order(a.high, b.low), order(a.low, b.high)
        return Interval(low, high) if step.function in ("lt", "le") else Interval(high, low)


def _bound_dtype(dtype: torch.dtype) -> torch.dtype:
    return compute_dtype(dtype) if dtype.is_floating_point else dtype


def _named(out: Emitter, bounds: Interval) -> Interval:
    return Interval(out.let("low", bounds.low), out.let("high", bounds.high))


def _limits(dtype: torch.dtype) -> Interval:
    return Interval(
        *(spelling.literal(str(end), dtype) for end in (torch.iinfo(dtype).min, torch.iinfo(dtype).max))
    )


def _negated(truth: Interval) -> Interval:
    return Interval(truth.high == 0, truth.low == 0)


def _where(test: Term, a: Interval, b: Interval) -> Interval:
    return Interval(tl.where(test, a.low, b.low), tl.where(test, a.high, b.high))


def _unless_wrapped(out: Emitter, bounds: Interval, dtype: torch.dtype) -> Interval:
    """If one operand of an integer sum is exact, the bounds cross where only one of them overflows."""
    if dtype.is_floating_point:
        return bounds
    bounds = _named(out, bounds)
    return _where(bounds.low <= bounds.high, bounds, _limits(dtype))


def _either(test: Interval, a: Interval, b: Interval, dtype: torch.dtype) -> Interval:
    if dtype == torch.bool:
        both = Interval(a.low & b.low, a.high | b.high)
    else:
        keep_nan = name("tl.PropagateNan.ALL") if dtype.is_floating_point else None
        both = Interval(tl.minimum(a.low, b.low, keep_nan), tl.maximum(a.high, b.high, keep_nan))
    return _where(test.low, a, _where(test.high, both, b))
