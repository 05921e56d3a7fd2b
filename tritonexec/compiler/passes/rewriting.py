"""Applies tables of rewrite rules in one sweep, and merges equal nodes on the way."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tritonexec.ir.graph import Graph, Input, Node, Op, State
from tritonexec.ir.primitives import Full, Opaque, Pointwise, View
from tritonexec.ir.symbolic.expr import Dim, Expr
from tritonexec.ir.types import TensorType

# A rule sees a node whose operands are already rewritten, and gives its replacement or None.
Rule: TypeAlias = Callable[["Rewriter", Node], Node | None]
Rules: TypeAlias = Mapping[type[Op], Sequence[Rule]]

MAX_VIEWS = 12  # How far back a chain of views is followed.
MAX_NESTING = 24  # Of rules within rules. Past it a node stays as it is, which is never wrong.


class Rewriter:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._settled: dict[tuple[Op, tuple[Node, ...], str | None], Node] = {}
        self._nesting = 0
        self.fixed: set[Node] = set()  # The nodes that depend on no input and no state.

    def make(self, like: Node, op: Op, *operands: Node) -> Node:
        """A rewritten node with the origin and the device of `like`."""
        return self.settle(like.derive(op, *operands))

    def settle(self, node: Node) -> Node:
        if isinstance(node.op, Input | State | Opaque):
            return node
        key = node.op, node.inputs, node.device
        if key not in self._settled:
            if self.fixed.issuperset(node.inputs):
                self.fixed.add(node)
            self._settled[key] = self._apply(node) if self._nesting < MAX_NESTING else node
        return self._settled[key]

    def _apply(self, node: Node) -> Node:
        self._nesting += 1
        found = (rule(self, node) for rule in self._rules.get(type(node.op), ()))
        fitting = (new for new in found if new and (new.type, new.device) == (node.type, node.device))
        result = next(fitting, node)
        self._nesting -= 1
        return result


def rewrite(graph: Graph, rules: Rules) -> Graph:
    rewriter = Rewriter(rules)
    return graph.map(lambda node, operands: rewriter.settle(rewired(node, operands)))


def rewired(node: Node, operands: tuple[Node, ...]) -> Node:
    """`node` on other operands of the same types."""
    return node if operands == node.inputs else dataclasses.replace(node, inputs=operands)


def replay(steps: Sequence[Node], operand: Node) -> Node:
    """Applies the ops of a chain of nodes, first to last, to another operand."""
    for step in steps:
        operand = step.derive(step.op, operand)
    return operand


def behind_views(node: Node, device: str | None) -> tuple[Node, list[Node]]:
    """What `node` shows, and the views on `device` that lead from there to it."""
    views: list[Node] = []
    while isinstance(node.op, View) and node.device == device and len(views) < MAX_VIEWS:
        views.append(node)
        (node,) = node.inputs
    return node, views[::-1]


def inner(node: Node, position: int = 0) -> Op | None:
    """The op behind an operand. No pattern reaches onto another device."""
    operand = node.inputs[position]
    return operand.op if operand.device == node.device else None


def sole_user(graph: Graph, node: Node) -> Node | None:
    users = graph.users[node]
    return users[0] if len(users) == 1 and node not in graph.results else None


def number(node: Node) -> float | None:
    """The number that fills `node`, if one does."""
    return node.op.value if isinstance(node.op, Full) and not isinstance(node.op.value, Expr) else None


def function_of(node: Node) -> str | None:
    """The name of the pointwise function that `node` applies, if it applies one."""
    return node.op.function if isinstance(node.op, Pointwise) else None


def filled(like: Node, value: Dim | float, result: TensorType | None = None) -> Node:
    return like.derive(Full(result or like.type, value))
