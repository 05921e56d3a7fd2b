"""Exact rules for pointwise ops and casts: none changes a NaN, the sign of a zero, or a rounding."""

from __future__ import annotations

import math

import torch

from tritonexec.compiler.passes.elements import Reasoner, evaluate_numbers
from tritonexec.compiler.passes.simplifier import Rules, Simplifier
from tritonexec.compiler.rewriting import (
    behind_views,
    filled,
    function_of,
    number,
    operand_op,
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


def constant_operands(simplifier: Simplifier, node: Node) -> Node | None:
    numbers = [value for value in map(number, node.inputs) if value is not None]
    value = evaluate_numbers(node, numbers) if len(numbers) == len(node.inputs) else None
    return None if value is None else simplifier.simplify(filled(node, value))


def neutral_operand(simplifier: Simplifier, node: Node) -> Node | None:
    neutral, positions = _NEUTRAL.get(function_of(node) or "", (0, ()))
    for position in positions:
        value = number(node.inputs[position])
        if value == neutral and (
            isinstance(value, int) or math.copysign(1, value) == math.copysign(1, neutral)
        ):
            return node.inputs[1 - position]
    return None


def constant_condition(simplifier: Simplifier, node: Node) -> Node | None:
    function, first = function_of(node), node.inputs[0]
    if function == "where" and (number(first) is not None or node.inputs[1] is node.inputs[2]):
        return node.inputs[1 if number(first) else 2]
    if function == "bitwise_not" and operand_op(node) == node.op:
        return first.inputs[0]
    if function in ("bitwise_and", "bitwise_or") and node.type.dtype == torch.bool:
        for this, other in (node.inputs, node.inputs[::-1]):
            if number(this) is not None:
                return other if number(this) == (function == "bitwise_and") else this
    return None


def decided_comparison(simplifier: Simplifier, node: Node) -> Node | None:
    """A comparison with one outcome for every element and size, such as `arange(n) >= 0`."""
    if function_of(node) not in COMPARISONS or node not in simplifier.constant:
        return None
    outcome = Reasoner().element(node, loop_index(node.type.shape))
    return simplifier.simplify(filled(node, outcome)) if isinstance(outcome, bool) else None


def before_broadcast(simplifier: Simplifier, node: Node) -> Node | None:
    """Computes once for each distinct element, and broadcasts the result."""
    sources = [each for each in node.inputs if not isinstance(each.op, Full)]
    if not sources or not all(isinstance(each.op, Expand) and each.device == node.device for each in sources):
        return None
    columns = zip(*(each.inputs[0].type.shape for each in sources))
    shape = tuple(size if set(sizes) != {1} else 1 for size, sizes in zip(node.type.shape, columns))
    if shape == node.type.shape:
        return None
    small = simplifier.make(node, node.op, *(_shrunk(simplifier, each, shape) for each in node.inputs))
    return simplifier.make(node, Expand(node.type.shape), small)


def constant_before_broadcast(simplifier: Simplifier, node: Node) -> Node | None:
    """Lets constant folding store the small result. For other values, fusion decides where to compute."""
    return before_broadcast(simplifier, node) if node in simplifier.constant else None


def _shrunk(simplifier: Simplifier, node: Node, shape: Index) -> Node:
    op = (
        Full(TensorType(shape, node.type.dtype), node.op.value)
        if isinstance(node.op, Full)
        else Expand(shape)
    )
    return simplifier.make(node, op, *node.inputs)


def redundant_cast(simplifier: Simplifier, node: Node) -> Node | None:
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
        x = simplifier.make(view, view.op, x)
    return simplifier.make(node, node.op, x)


POINTWISE_RULES: Rules = {
    Pointwise: [
        constant_operands,
        neutral_operand,
        constant_condition,
        constant_before_broadcast,
        decided_comparison,
    ],
    Cast: [redundant_cast, constant_operands, constant_before_broadcast],
}
