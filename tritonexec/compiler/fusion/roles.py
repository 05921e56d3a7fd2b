"""What fusion needs to know about a node."""

from __future__ import annotations

from collections.abc import Iterator

from tritonexec.ir.graph import Graph, Input, Node, Stored
from tritonexec.ir.primitives import (
    Attention,
    Cast,
    Full,
    Matmul,
    Opaque,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    View,
)
from tritonexec.ir.primitives.pointwise import is_widening
from tritonexec.ir.primitives.views import Packed


def is_fixed(node: Node) -> bool:
    """Whether the value lies in memory no matter how the graph is fused."""
    return isinstance(node.op, Input | Stored | Opaque | Scatter)


def is_anchor(node: Node) -> bool:
    """Whether the op has a loop of its own, and so is computed once, in one kernel."""
    return isinstance(node.op, Matmul | Attention | Reduce | Scan)


def is_transparent(node: Node) -> bool:
    """Whether storing the operand instead is never worse."""
    if isinstance(node.op, Cast):
        return is_widening(node.inputs[0].type.dtype, node.type.dtype)
    return isinstance(node.op, View)


def under_reshapes(node: Node) -> Node:
    while isinstance(node.op, Reshape):
        (node,) = node.inputs
    return node


def under_rearranging(node: Node) -> Node:
    while isinstance(node.op, Reshape | Permute):
        (node,) = node.inputs
    return node


def dot_operands(graph: Graph) -> Iterator[Node]:
    """The values that feed tensor cores in a loop. Only plain loads can be pipelined there."""
    for node in graph.nodes:
        if isinstance(node.op, Matmul | Attention):
            for operand in node.inputs[:2] if isinstance(node.op, Matmul) else node.inputs[1:3]:
                while isinstance(operand.op, View | Pad) and not isinstance(operand.op, Packed):
                    operand = operand.inputs[0]
                if not isinstance(operand.op, Full):
                    yield operand
