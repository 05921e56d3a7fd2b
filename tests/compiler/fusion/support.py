import torch

from tests.compiler.support import graph_of, shaped
from tritonexec.backends.triton.compilation import parse_target
from tritonexec.compiler.fusion import fuse
from tritonexec.compiler.kernel import Apply
from tritonexec.compiler.legalise import legalise
from tritonexec.compiler.passes import simplify
from tritonexec.ir.graph import Node
from tritonexec.plan import Layout, Role


def fused_graph(graph, inputs=None):
    """What fusion makes of a graph for an H100. Nothing is compiled or run."""
    placed = graph.map(lambda node, operands: Node(node.op, operands, node.type, node.origin, "cuda:0"))
    legal = legalise(simplify(placed), parse_target("sm_90"))
    return fuse(legal, inputs or [Layout()] * len(graph.inputs), [Layout()] * len(graph.outputs))


def fused(function, *examples):
    return fused_graph(graph_of(function, *examples))


def f32(*shape):
    return shaped(*shape, dtype=torch.float32)


def cat(parts, dim=0):
    """Joins tensors or a builder's values."""
    return torch.cat(parts, dim) if isinstance(parts[0], torch.Tensor) else parts[0].builder.cat(parts, dim)


def templates(result):
    return [task.kernel.template.value for task in result.tasks]


def instructions(result, kind):
    return [each for task in result.tasks for each in task.kernel.body if isinstance(each, kind)]


def functions(task):
    """The scalar functions that a kernel applies, in order."""
    return [each.function for each in task.kernel.body if isinstance(each, Apply)]


def intermediates(result):
    written = (each for task in result.tasks for each in task.writes)
    return list(dict.fromkeys(each for each in written if each.role is Role.ARENA))
