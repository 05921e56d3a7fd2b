"""Exact rules for the ops that only move elements. Broadcasts sink to the end of a chain of views."""

from __future__ import annotations

from tritonexec.compiler.passes.elements import Reasoner
from tritonexec.compiler.passes.simplifier import Rules, Simplifier
from tritonexec.compiler.rewriting import filled, operand_op
from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Concat, Expand, Full, Gather, Pad, Permute, Remap, Reshape, Slice
from tritonexec.ir.primitives.views import replaced
from tritonexec.ir.symbolic.algebra import at_most, below
from tritonexec.ir.symbolic.expr import Dim, Index, variables
from tritonexec.ir.symbolic.indices import flatten, loop_index, product


def same_shape(simplifier: Simplifier, node: Node) -> Node | None:
    """For the ops that do nothing unless they change the shape."""
    return node.inputs[0] if node.inputs[0].type == node.type else None


def view_of_full(simplifier: Simplifier, node: Node) -> Node | None:
    source = node.inputs[0].op
    return simplifier.simplify(filled(node, source.value)) if isinstance(source, Full) else None


def same_op_twice(simplifier: Simplifier, node: Node) -> Node | None:
    """Of two reshapes, or two broadcasts, the second is enough."""
    return (
        simplifier.make(node, node.op, *node.inputs[0].inputs)
        if type(operand_op(node)) is type(node.op)
        else None
    )


def permutes(simplifier: Simplifier, node: Node) -> Node | None:
    (x,) = node.inputs
    match node.op, operand_op(node):
        case Permute(second), Permute(first):
            return simplifier.make(node, Permute(tuple(first[axis] for axis in second)), *x.inputs)
        case Permute(order), _ if _is_sorted([axis for axis in order if x.type.shape[axis] != 1]):
            return simplifier.make(node, Reshape(node.type.shape), x)
        case Permute(order), Expand():
            return simplifier.make(node, Expand(node.type.shape), simplifier.make(node, node.op, *x.inputs))
    return None


def slices(simplifier: Simplifier, node: Node) -> Node | None:
    (x,) = node.inputs
    match node.op, operand_op(node):
        case Slice(start=0, step=1), _ if x.type == node.type:
            return x
        case Slice(axis, start, length, step), Slice() as first if first.axis == axis:
            merged = Slice(axis, first.start + start * first.step, length, step * first.step)
            return simplifier.make(node, merged, *x.inputs)
        case Slice(axis), Expand():
            (small,) = x.inputs
            taken = small if small.type.shape[axis] == 1 else simplifier.make(node, node.op, small)
            return simplifier.make(node, Expand(node.type.shape), taken)
        case Slice(axis, start, length, 1), Concat() as joined if joined.axis == axis:
            for piece in x.inputs[:16]:
                if at_most(0, start) and at_most(start + length, piece.type.shape[axis]):
                    return simplifier.make(node, Slice(axis, start, length), piece)
                start -= piece.type.shape[axis]
    return None


def reshaped_broadcast(simplifier: Simplifier, node: Node) -> Node | None:
    """A reshape that does not mix repeated axes with the others can come first."""
    (x,) = node.inputs
    if not isinstance(node.op, Reshape) or not isinstance(broadcast := operand_op(node), Expand):
        return None
    (small,), loops = x.inputs, loop_index(node.type.shape)
    index = broadcast.source_index(node.op.source_index(loops, x.type.shape), small.type.shape)
    position = flatten(index, small.type.shape)
    shape = _varying(node.type.shape, position)
    if product(shape) != small.type.numel or flatten(loop_index(shape), shape) != position:
        return None
    return simplifier.make(node, Expand(node.type.shape), simplifier.make(node, Reshape(shape), small))


def plain_remap(simplifier: Simplifier, node: Node) -> Node | None:
    """A remap that only reshapes or repeats."""
    (x,) = node.inputs
    assert isinstance(node.op, Remap)
    index, shape = node.op.index, _varying(node.type.shape, *node.op.index)
    if shape != node.type.shape:
        return simplifier.make(node, Expand(node.type.shape), simplifier.make(node, Remap(shape, index), x))
    if x.type.numel == node.type.numel and flatten(index, x.type.shape) == flatten(loop_index(shape), shape):
        return simplifier.make(node, Reshape(shape), x)
    return None


def gather_as_view(simplifier: Simplifier, node: Node) -> Node | None:
    """A gather is a view if its indices are a formula that provably stays in range."""
    x, *indices = node.inputs
    assert isinstance(node.op, Gather)
    if not simplifier.constant.issuperset(indices):
        return None
    loops, given = loop_index(node.type.shape), iter(indices)
    index = []
    for size, axis in zip(x.type.shape, node.op.axes):
        position = Reasoner().element(next(given), loops) if axis is None else loops[axis]
        if not isinstance(position, Dim) or not (at_most(0, position) and below(position, size)):
            return None
        index.append(position)
    return simplifier.make(node, Remap(node.type.shape, tuple(index)), x)


def empty_pieces(simplifier: Simplifier, node: Node) -> Node | None:
    pieces = [piece for piece in node.inputs if 0 not in piece.type.shape]
    if len(pieces) == 1:
        return pieces[0]
    return simplifier.make(node, node.op, *pieces) if 0 < len(pieces) < len(node.inputs) else None


def joined_slices(simplifier: Simplifier, node: Node) -> Node | None:
    """Neighbouring slices of one tensor, put back together."""
    assert isinstance(node.op, Concat)
    axis, first = node.op.axis, node.inputs[0]
    if not isinstance(first.op, Slice):
        return None
    start = first.op.start
    for position, piece in enumerate(node.inputs):
        if (
            operand_op(node, position) != Slice(axis, start, piece.type.shape[axis])
            or piece.inputs != first.inputs
        ):
            return None
        start += piece.type.shape[axis]
    return simplifier.make(node, Slice(axis, first.op.start, node.type.shape[axis]), *first.inputs)


def _is_sorted(axes: list[int]) -> bool:
    return axes == sorted(axes)


def _varying(shape: Index, *expressions: Dim) -> Index:
    """`shape`, with size 1 for the axes whose loop variable is in none of `expressions`."""
    used = frozenset().union(*map(variables, expressions))
    for axis, loop in enumerate(loop_index(shape)):
        if loop not in used:
            shape = replaced(shape, axis, 1)
    return shape


VIEW_RULES: Rules = {
    Reshape: [same_shape, view_of_full, same_op_twice, reshaped_broadcast],
    Permute: [view_of_full, permutes],
    Expand: [same_shape, view_of_full, same_op_twice],
    Slice: [view_of_full, slices],
    Remap: [view_of_full, plain_remap],
    Pad: [same_shape],
    Concat: [empty_pieces, joined_slices],
    Gather: [gather_as_view],
}
