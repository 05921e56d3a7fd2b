"""What a graph's ops require of its sizes, where the ranges of the symbols do not prove it.

A kernel for `x.reshape(-1, 2)` or `table[:n]` would run on any size, and read the wrong elements.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tritonexec.ir.blame import node_label
from tritonexec.ir.graph import Graph, Node
from tritonexec.ir.primitives import Pad, Reduce, Reshape, Slice, TopK
from tritonexec.ir.primitives.reductions import ARITHMETIC
from tritonexec.ir.symbolic import guards
from tritonexec.ir.symbolic.algebra import at_most
from tritonexec.ir.symbolic.expr import Dim
from tritonexec.ir.symbolic.guards import SizeRule

# The source ops that are undefined on an empty axis. `any`, softmax and ONNX's `ReduceMax` use the same
# primitives, but are defined there.
_NEED_AN_ELEMENT = {"amax", "amin", "aminmax", "max", "min", "argmax", "argmin", "ArgMax", "ArgMin"}
_NEED_AN_ELEMENT |= {"linalg_vector_norm", "linalg_norm", "norm"}  # Only with `ord=inf` or `-inf`.


def size_rules(graph: Graph) -> tuple[SizeRule, ...]:
    return rules_of(graph.nodes) if graph.symbols else ()


def rules_of(nodes: Iterable[Node]) -> tuple[SizeRule, ...]:
    """The distinct rules, each named after the first node that needs it."""
    rules: dict[guards.Formula, SizeRule] = {}
    for node in nodes:
        for condition in _conditions(node):
            rules.setdefault(condition, SizeRule(condition, node_label(node.origin.name, node.origin.op)))
    return tuple(rules.values())


def _conditions(node: Node) -> Iterator[guards.Formula]:
    op, shape = node.op, node.type.shape
    for size in (*shape, *op.before, *op.after) if isinstance(op, Pad) else shape:
        yield from _ordered(0, size)
    if isinstance(op, Reshape) and node.type.numel != node.inputs[0].type.numel:
        yield ("==", guards.of_dim(node.inputs[0].type.numel), guards.of_dim(node.type.numel))
    elif isinstance(op, Reduce) and op.kind not in ARITHMETIC and node.origin.op in _NEED_AN_ELEMENT:
        for axis in op.axes:
            yield from _ordered(1, node.inputs[0].type.shape[axis])
    elif isinstance(op, TopK):
        yield from _ordered(op.k, node.inputs[0].type.shape[-1])
    elif isinstance(op, Slice) and op.length != 0:
        first, last = (op.start, op.start + (op.length - 1) * op.step)[:: 1 if op.step > 0 else -1]
        for inside in (*_ordered(0, first), *_ordered(last + 1, node.inputs[0].type.shape[op.axis])):
            yield inside if at_most(1, op.length) else ("or", inside, ("==", guards.of_dim(op.length), 0))


def _ordered(small: Dim, large: Dim) -> Iterator[guards.Formula]:
    if not at_most(small, large):
        yield ("<=", guards.of_dim(small), guards.of_dim(large))
