"""Exact rules for pointwise ops and casts: none changes a NaN, the sign of a zero, or a rounding."""

from __future__ import annotations

import math

import torch

from tritonexec.compiler.passes.elements import Reasoner, evaluate_numbers
from tritonexec.compiler.passes.rewriting import (
    Rewriter,
    Rules,
    behind_views,
    filled,
    function_of,
    inner,
    number,
)
from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Cast, Expand, Full, Pointwise
from tritonexec.ir.primitives.pointwise import is_widening
from tritonexec.ir.symbolic.expr import Index
from tritonexec.ir.symbolic.indices import loop_index
from tritonexec.ir.symbolic.scalars import COMPARISONS
from tritonexec.ir.types import TensorType

# The operand that leaves the other as it is, and the positions where it may stand. Adding +0.0 is not among
# them: it turns -0.0 into +0.0.
_NEUTRAL: dict[str, tuple[float, tuple[int, ...]]] = {
    "add": (-0.0, (0, 1)),
    "sub": (0.0, (1,)),
    "mul": (1, (0, 1)),
    "div": (1, (1,)),
    "bitwise_or": (0, (0, 1)),
    "bitwise_xor": (0, (0, 1)),
}


def of_numbers(rewriter: Rewriter, node: Node) -> Node | None:
    numbers = [value for value in map(number, node.inputs) if value is not None]
    value = evaluate_numbers(node, numbers) if len(numbers) == len(node.inputs) else None
    return None if value is None else rewriter.settle(filled(node, value))


def neutral_operand(rewriter: Rewriter, node: Node) -> Node | None:
    neutral, positions = _NEUTRAL.get(function_of(node) or "", (0, ()))
    for position in positions:
        value = number(node.inputs[position])
        if value == neutral and (
            isinstance(value, int) or math.copysign(1, value) == math.copysign(1, neutral)
        ):
            return node.inputs[1 - position]
    return None


def known_truth(rewriter: Rewriter, node: Node) -> Node | None:
    function, first = function_of(node), node.inputs[0]
    if function == "where" and (number(first) is not None or node.inputs[1] is node.inputs[2]):
        return node.inputs[1 if number(first) else 2]
    if function == "bitwise_not" and inner(node) == node.op:
        return first.inputs[0]
    if function in ("bitwise_and", "bitwise_or") and node.type.dtype == torch.bool:
        for this, other in (node.inputs, node.inputs[::-1]):
            if number(this) is not None:
                return other if number(this) == (function == "bitwise_and") else this
    return None


def settled_comparison(rewriter: Rewriter, node: Node) -> Node | None:
    """Such as `arange(n) >= 0`."""
    if function_of(node) not in COMPARISONS or node not in rewriter.fixed:
        return None
    outcome = Reasoner().element(node, loop_index(node.type.shape))
    return rewriter.settle(filled(node, outcome)) if isinstance(outcome, bool) else None


def before_broadcast(rewriter: Rewriter, node: Node) -> Node | None:
    """Computes once for each distinct element, and broadcasts the result."""
    sources = [each for each in node.inputs if not isinstance(each.op, Full)]
    if not sources or not all(isinstance(each.op, Expand) and each.device == node.device for each in sources):
        return None
    columns = zip(*(each.inputs[0].type.shape for each in sources))
    shape = tuple(size if set(sizes) != {1} else 1 for size, sizes in zip(node.type.shape, columns))
    if shape == node.type.shape:
        return None
    small = rewriter.make(node, node.op, *(_shrunk(rewriter, each, shape) for each in node.inputs))
    return rewriter.make(node, Expand(node.type.shape), small)


def constant_before_broadcast(rewriter: Rewriter, node: Node) -> Node | None:
    """Leaves folding something small to store. Where to compute other values is for fusion to say."""
    return before_broadcast(rewriter, node) if node in rewriter.fixed else None


def _shrunk(rewriter: Rewriter, node: Node, shape: Index) -> Node:
    op = (
        Full(TensorType(shape, node.type.dtype), node.op.value)
        if isinstance(node.op, Full)
        else Expand(shape)
    )
    return rewriter.make(node, op, *node.inputs)


def needless_cast(rewriter: Rewriter, node: Node) -> Node | None:
    """A cast to the same dtype, or one that follows a widening cast, with or without views between."""
    x, target = node.inputs[0], node.type.dtype
    if x.type.dtype == target:
        return x
    x, views = behind_views(x, node.device)
    if not isinstance(x.op, Cast) or x.device != node.device:
        return None
    source = x.inputs[0].type.dtype
    # A float that is out of an integer's range does not wrap as an integer does.
    keeps_kind = source.is_floating_point == x.type.dtype.is_floating_point or source in (target, torch.bool)
    if not (is_widening(source, x.type.dtype) and keeps_kind):
        return None
    (x,) = x.inputs
    for view in views:
        x = rewriter.make(view, view.op, x)
    return rewriter.make(node, node.op, x)


POINTWISE_RULES: Rules = {
    Pointwise: [of_numbers, neutral_operand, known_truth, constant_before_broadcast, settled_comparison],
    Cast: [needless_cast, of_numbers, constant_before_broadcast],
}
