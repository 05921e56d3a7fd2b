"""Rewrites, once sizes and the target are known, what no template runs well into what one does.

GEMV, depthwise convolution, split-K, split-KV, split reductions and top-k are all such rewrites. So they
need no kernels of their own, and they fuse with their neighbours like anything else.
"""

from __future__ import annotations

from tritonexec.compiler.legalise import reductions
from tritonexec.compiler.legalise.attention import attention
from tritonexec.compiler.legalise.matmuls import matmul
from tritonexec.compiler.legalise.nodes import full
from tritonexec.compiler.legalise.ranking import top_k
from tritonexec.compiler.legalise.scatters import scatter
from tritonexec.errors import GraphError
from tritonexec.ir.graph import Graph, Input, Node, Stored, with_inputs
from tritonexec.ir.primitives import (
    Attention,
    Cast,
    Concat,
    Expand,
    Gather,
    Matmul,
    Opaque,
    Pointwise,
    Reduce,
    Reshape,
    Scan,
    Scatter,
    TopK,
)
from tritonexec.options import Target

_MAX_JOINED = 64
_HORIZON = 32  # How many nodes ahead to look for a consumer.


def legalise(graph: Graph, target: Target) -> Graph:
    def rebuild(original: Node, operands: tuple[Node, ...]) -> Node:
        node = with_inputs(original, operands)
        if isinstance(node.op, Input | Stored | Opaque):
            return node
        if node.type.numel == 0:
            return full(node, 0)
        match node.op:
            case Matmul():
                return matmul(node, target, _leads_to(graph, original, Reduce))
            case Attention():
                return attention(node, target)
            case Reduce():
                is_norm = _leads_to(graph, original, Expand)
                length = reductions.SPLIT_NORM_LENGTH if is_norm else reductions.SPLIT_LENGTH
                return reductions.reduce(node, target, length)
            case Scan() if node.type.shape[-1] == 1:
                return operands[0]
            case TopK():
                return top_k(node, target)
            case Scatter():
                return scatter(node, target)
            case Gather() if operands[0].type.numel == 0:
                raise GraphError(
                    f"node {node.origin.name!r} ({node.origin.op}): an empty tensor has no index"
                )
            case Concat():
                return _nested(node)
        return node

    return graph.map(rebuild)


def _leads_to(graph: Graph, node: Node, kind: type) -> bool:
    """Whether an op of this kind follows, with only elementwise ops between."""
    pending = [node]
    for each in pending:
        if len(pending) > _HORIZON or any(isinstance(user.op, kind) for user in graph.users[each]):
            return len(pending) <= _HORIZON
        elementwise = (user for user in graph.users[each] if isinstance(user.op, Pointwise | Cast | Reshape))
        pending += [user for user in elementwise if user not in pending]
    return False


def _nested(concat: Node) -> Node:
    """A kernel takes only so many pointers, so fusion needs places to cut a wide concatenation."""
    parts = concat.inputs
    while len(parts) > _MAX_JOINED:
        starts = range(0, len(parts), _MAX_JOINED)
        parts = tuple(concat.derive(concat.op, *parts[start : start + _MAX_JOINED]) for start in starts)
    return with_inputs(concat, parts)
