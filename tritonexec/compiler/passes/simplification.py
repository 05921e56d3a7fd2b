"""Common subexpressions and the exact rules. This pass makes no constants, so any bucket may run it again."""

from __future__ import annotations

import torch

from tritonexec.compiler.passes.pointwise_rules import POINTWISE_RULES
from tritonexec.compiler.passes.rewriting import Rewriter, Rules, filled, number, rewrite
from tritonexec.compiler.passes.view_rules import VIEW_RULES
from tritonexec.ir.graph import Graph, Node
from tritonexec.ir.primitives import Attention, Expand, Iota, Matmul, Pointwise, Reduce, Reshape, Scan, TopK


def _without_elements(rewriter: Rewriter, node: Node) -> Node | None:
    return rewriter.settle(filled(node, 0)) if 0 in node.type.shape else None


def _running_count(rewriter: Rewriter, node: Node) -> Node | None:
    """The running sum of one integer, as of a mask that hides nothing."""
    step = number(node.inputs[0])
    if node.op != Scan("sum") or node.type.dtype != torch.int64 or step is None:
        return None
    if step == 0:
        return node.inputs[0]
    *batch, length = node.type.shape
    count = rewriter.make(node, Iota(length))
    for function, operand in ("add", 1), ("mul", step):
        count = rewriter.make(node, Pointwise(function), count, filled(count, operand))
    row = rewriter.make(node, Reshape((1,) * len(batch) + (length,)), count)
    return rewriter.make(node, Expand(node.type.shape), row)


_OTHER_RULES: Rules = {Scan: [_running_count], Attention: [], Iota: [], Matmul: [], Reduce: [], TopK: []}
_RULES: Rules = {
    kind: [_without_elements, *rules]
    for kind, rules in {**VIEW_RULES, **POINTWISE_RULES, **_OTHER_RULES}.items()
}


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _RULES)
