"""Common subexpressions and the exact rules. This pass makes no constants, so any bucket may run it again."""

from __future__ import annotations

from tritonexec.ir.graph import Graph, Node, Op
from tritonexec.passes.pointwise_rules import POINTWISE_RULES
from tritonexec.passes.rewriting import Rewriter, Rules, filled, rewrite
from tritonexec.passes.view_rules import VIEW_RULES
from tritonexec.primitives import Attention, Iota, Matmul, Reduce, Scan, TopK


def _without_elements(rewriter: Rewriter, node: Node) -> Node | None:
    return rewriter.settle(filled(node, 0)) if 0 in node.type.shape else None


_OTHERS: list[type[Op]] = [Attention, Iota, Matmul, Reduce, Scan, TopK]
_RULES: Rules = {
    kind: [_without_elements, *rules]
    for kind, rules in {**dict.fromkeys(_OTHERS, ()), **VIEW_RULES, **POINTWISE_RULES}.items()
}


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _RULES)
