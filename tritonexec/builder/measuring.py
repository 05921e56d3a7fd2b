"""Sizes that depend on values, and checks of values. Both take effect when the graph runs."""

from __future__ import annotations

import itertools
import math
import re

import torch

from tritonexec.builder.core import GraphBuilder, Value
from tritonexec.ir.blame import node_label
from tritonexec.ir.graph import Measure
from tritonexec.ir.primitives import Full, Gather
from tritonexec.ir.symbolic import guards
from tritonexec.ir.symbolic.expr import Dim, Symbol, lower, upper

_NAME_LENGTH = 40


def measure(count: Value, bound: Dim | None = None, least: int = 0) -> Dim:
    """The integer in `count`, as a size. A run waits for it, unless nothing turns out to use the size."""
    g, count = count.builder, count.reshape(()).to(torch.int64)
    known = count.node.op.value if isinstance(count.node.op, Full) else None
    if isinstance(known, Dim) and lower(known) >= least:
        return known
    scope = g._scope
    if (number := scope.number(count.node)) not in scope.sizes:
        size, is_new = new_size(g, count.node.origin.name, least, math.inf if bound is None else upper(bound))
        if is_new:
            assert isinstance(size, Symbol)
            scope.measures.append(Measure(size, count.node, None, bound))
        else:
            check(count == size, f"{_label(count)} gives a size that other ops need to be {size}, but is not")
        scope.sizes[number] = size
    return scope.sizes[number]


def new_size(g: GraphBuilder, name: str, lo: int = 0, hi: float = math.inf) -> tuple[Dim, bool]:
    """A size named after an op, and whether it is a new symbol: it may be known to equal another."""
    scope = g._scope
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII)[-_NAME_LENGTH:].lstrip("_0123456789") + "_size"
    names = (f"{stem}{serial or ''}" for serial in itertools.count())
    name = next(each for each in names if each not in scope.names and each not in g._symbols)
    scope.names.append(name)
    if name in scope.facts or lo == hi:
        return scope.facts.get(name, lo), False
    return Symbol(name, lo, hi), True


def check(condition: Value, problem: str) -> Value:
    """Makes a run fail with `problem` unless all of `condition` holds. It does not wait.

    The result is true. The graph's outputs depend on it, and so may anything that must not run before it.
    """
    g, holds = condition.builder, condition.bool()
    failed = ~(holds.reshape(()) if holds.numel() == 1 else holds.all())
    # A table of one entry, read at index 1, raises as any index out of range does.
    table = g.full((1,), True, torch.bool)
    passed = g.emit(Gather((None,), problem=problem), table, failed.to(torch.int64))
    g._scope.checks.append(passed.node)
    return passed


def assume(g: GraphBuilder, condition: guards.Formula) -> None:
    """Makes a run fail unless its measured sizes meet `condition`, before any kernel relies on that."""
    origin = g._origin
    is_op = origin and not origin.op.startswith("_assert")
    rule = guards.SizeRule(
        condition, node_label(origin.name, origin.op) if origin and is_op else "the source"
    )
    if all(each.condition != condition for each in g._scope.conditions):
        g._scope.conditions.append(rule)


def _label(value: Value) -> str:
    return node_label(value.node.origin.name, value.node.origin.op)
