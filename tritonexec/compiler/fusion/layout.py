"""Chooses the order of an intermediate's axes in memory: the order that its main operand has.

That keeps a network of convolutions channels-last, with no pass for layouts.
"""

from __future__ import annotations

from collections.abc import Mapping

from tritonexec.compiler.fusion.loops import Group
from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Attention, Cast, Concat, Expand, Full, Pad, Pointwise, View
from tritonexec.ir.primitives.views import Packed
from tritonexec.ir.symbolic.algebra import substitute
from tritonexec.ir.symbolic.expr import Dim, Index, Symbol, Var, upper, variables_of
from tritonexec.ir.symbolic.indices import dense_strides, flatten, loop_index, offset_of
from tritonexec.plan import Buffer


def preferred_strides(node: Node, group: Group, memory: Mapping[Node, Buffer]) -> Index:
    shape = node.type.shape
    index = loop_index(shape)
    offset = _source_offset(node, index, group, memory)
    steps = [abs(step_along(offset, i)) if isinstance(i, Var) else 0 for i in index]
    return dense_strides(shape, sorted(range(len(shape)), key=lambda axis: (bool(steps[axis]), -steps[axis])))


def step_along(offset: Dim, var: Var) -> int:
    """How far `offset` typically moves when `var` goes up by one, at the largest sizes."""
    sizes = {each: min(each.hi, 1 << 20) for each in variables_of(Symbol, offset)}
    origin = sizes | dict.fromkeys(variables_of(Var, offset), 0)
    # Several points, since a clamped, wrapped or repeated axis does not move at all of them.
    last = upper(var.extent) - 1
    points = sorted({min(point, last - 1) for point in (0, 1, last // 2, last // 2 + 1)} - {-1})
    steps = [
        substitute(offset, origin | {var: i + 1}) - substitute(offset, origin | {var: i}) for i in points
    ]
    return min((step for step in steps if isinstance(step, int) and step), key=abs, default=0)


def _source_offset(node: Node, index: Index, group: Group, memory: Mapping[Node, Buffer]) -> Dim:
    """Where an element comes from, following main operands back to a buffer or to an anchor's result."""
    while node not in memory:
        if isinstance(node.op, View) and not isinstance(node.op, Packed):
            index = node.op.source_index(index, node.inputs[0].type.shape)
            node = node.inputs[0]
        elif isinstance(node.op, Pointwise):
            node = min(node.inputs, key=lambda each: (_is_broadcast(each), each not in group.members))
        elif isinstance(node.op, Cast | Pad | Concat) or _has_shape_of_query(node):
            node = node.inputs[0]
        else:
            return flatten(index, node.type.shape)
    return offset_of(index, memory[node].strides)


def _has_shape_of_query(node: Node) -> bool:
    return isinstance(node.op, Attention) and node.type.shape == node.inputs[0].type.shape


def _is_broadcast(node: Node) -> bool:
    while isinstance(node.op, Cast):
        (node,) = node.inputs
    return isinstance(node.op, Expand | Full)
