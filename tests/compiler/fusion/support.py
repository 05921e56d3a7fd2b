from tests.compiler.support import graph_of
from tritonexec.backends.triton.compilation import parse_target
from tritonexec.compiler.fusion import fuse
from tritonexec.compiler.legalise import legalise
from tritonexec.compiler.passes import simplify
from tritonexec.ir.graph import Node
from tritonexec.plan import Layout


def fused_graph(graph, inputs=None):
    """What fusion makes of a graph for an H100. Nothing is compiled or run."""
    placed = graph.map(lambda node, operands: Node(node.op, operands, node.type, node.origin, "cuda:0"))
    legal = legalise(simplify(placed), parse_target("sm_90"))
    return fuse(legal, inputs or [Layout()] * len(graph.inputs), [Layout()] * len(graph.outputs))


def fused(function, *examples):
    return fused_graph(graph_of(function, *examples))
