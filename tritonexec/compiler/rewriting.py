"""How every pass and every legalising rule rewrites a graph, and the queries that patterns share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from tritonexec.builder import GraphBuilder, Value
from tritonexec.ir.graph import Graph, Node, Op
from tritonexec.ir.primitives import Full, Pointwise, Remap, View
from tritonexec.ir.symbolic.expr import Dim, Expr
from tritonexec.ir.types import TensorType

Replacements: TypeAlias = Mapping[Node, Node]

MAX_VIEWS = 12  # How far back a chain of views is followed.


def rewrite(graph: Graph, rule: Callable[[Node, Replacements], Node | None]) -> Graph:
    """Replaces each node, in order, with `rule(node, new)`, which has the node's type. None keeps the node.

    The rule matches on `graph`, whose users are known, and builds from `new`. That maps each earlier node
    to its replacement, and `node` to the same op on its operands' replacements.
    """
    new: dict[Node, Node] = {}

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        new[node] = node if operands == node.inputs else dataclasses.replace(node, inputs=operands)
        new[node] = rule(node, new) or new[node]
        return new[node]

    return graph.map(rebuild)


class ReplacementBuilder(GraphBuilder):
    """Builds what replaces the node `like`, with its origin and on its device."""

    def __init__(self, like: Node, make: Callable[..., Node] = Node.derive) -> None:
        super().__init__()
        self.like, self.make = like, make

    def emit(self, op: Op, *values: Value) -> Value:
        return Value(self, self.make(self.like, op, *(each.node for each in values)))


def values_for(like: Node, *nodes: Node) -> list[Value]:
    """`nodes` as values, so that a rule can write the replacement of `like` with the builder's ops."""
    g = ReplacementBuilder(like)
    return [Value(g, node) for node in nodes]


def with_bias(total: Value, bias: Sequence[Value]) -> Value:
    """Adds a matmul's bias, if it has one, to each row of its sums."""
    for each in bias:
        total = total + each.to(total.dtype).unsqueeze(-2)
    return total


def replay(steps: Sequence[Node], operand: Node) -> Node:
    """Applies the ops of a chain of nodes, first to last, to another operand."""
    for step in steps:
        operand = step.derive(step.op, operand)
    return operand


def behind_views(node: Node, device: str | None) -> tuple[Node, list[Node]]:
    """The node that `node` is a view of, and the views on `device` that lead from there to it."""
    views: list[Node] = []
    while isinstance(node.op, View) and node.device == device and len(views) < MAX_VIEWS:
        views.append(node)
        (node,) = node.inputs
    return node, views[::-1]


def is_remapped(node: Node, device: str | None) -> bool:
    """Whether a `Remap` is among the views behind `node`, as it is for a convolution's sliding windows."""
    return any(isinstance(view.op, Remap) for view in behind_views(node, device)[1])


def operand_op(node: Node, position: int = 0) -> Op | None:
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
