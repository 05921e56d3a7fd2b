"""Finds the norms that need no kernel, because every program of the product after them redoes them."""

from __future__ import annotations

from collections.abc import Collection

import torch

from tritonexec.compiler.fusion.loops import Group
from tritonexec.compiler.kernel import FEW_ROWS, Template
from tritonexec.ir.graph import Graph, Node
from tritonexec.ir.primitives import Matmul, Reduce, Reshape
from tritonexec.ir.symbolic.expr import Dim, upper
from tritonexec.ir.symbolic.indices import flatten

MAX_LENGTH = 1 << 14  # Of a row.
MAX_MATMUL_LOADS = 4  # Each takes a share of a matmul's pipeline, unless it is one number for a row.


def is_prologue(graph: Graph, group: Group, wanted: Collection[Node], readers: Collection[Group]) -> bool:
    """Whether the `readers` should each compute the values that are `wanted` of this group."""
    if group.template is not Template.REDUCTION or group.sinks or upper(group.inner[0].extent) > MAX_LENGTH:
        return False
    return _precedes_matmuls(graph, group, wanted) if group.axes else _precedes_gemvs(group, readers)


def _precedes_gemvs(group: Group, readers: Collection[Group]) -> bool:
    same_rows = all(each.template is Template.REDUCTION and each.inner == group.inner for each in readers)
    no_scans = all(isinstance(each.anchors[0].op, Reduce) for each in (group, *readers) if each.anchors)
    return same_rows and no_scans and all(each.axes for each in readers)


def _precedes_matmuls(graph: Graph, group: Group, wanted: Collection[Node]) -> bool:
    """Whether the group sums a few rows, which only matmuls read, with K along them."""
    row_sum = Reduce("sum", (len(group.shape) - 1,))
    if any((each.op, each.type.dtype) != (row_sum, torch.float32) for each in group.anchors):
        return False
    in_order = flatten(group.index, group.shape)
    return (
        len(wanted) > 0
        and sum(upper(each.type.numel) > FEW_ROWS for each, _ in group.cost.loads) <= MAX_MATMUL_LOADS
        and all(
            node in group.members
            and flatten(group.members[node], node.type.shape) == in_order
            and _is_only_left_operand(graph, node, group.inner[0].extent)
            for node in wanted
        )
    )


def _is_only_left_operand(graph: Graph, node: Node, depth: Dim) -> bool:
    shape = node.type.shape
    has_few_rows = len(shape) == 2 and upper(shape[0]) <= FEW_ROWS and shape[1] == depth
    return all(
        _is_only_left_operand(graph, user, depth)
        if isinstance(user.op, Reshape)
        else has_few_rows and isinstance(user.op, Matmul) and node not in user.inputs[1:]
        for user in graph.users[node]
    )
