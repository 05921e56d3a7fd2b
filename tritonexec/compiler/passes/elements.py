"""Works out a tensor's element at a symbolic index, where it follows from `arange`, sizes and numbers.

This is how a mask or an index that is computed from `arange` is understood at every length at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tritonexec.compiler.rewriting import function_of
from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Cast, Concat, Full, Iota, Pointwise, View
from tritonexec.ir.primitives.views import replaced
from tritonexec.ir.symbolic import algebra, scalars
from tritonexec.ir.symbolic.expr import Dim, Expr, Index, Var, lower
from tritonexec.ir.symbolic.scalars import UNKNOWN, Element

MAX_VISITS = 120  # Nodes that one question may look at, which also bounds its recursion.


class Reasoner:
    """A subclass can add facts: about the order of two indices, or about a node's values."""

    def __init__(self) -> None:
        self._known: dict[tuple[Node, Index], Element] = {}

    def element(self, node: Node, index: Index) -> Element:
        if (node, index) not in self._known and len(self._known) < MAX_VISITS:
            self._known[node, index] = None
            self._known[node, index] = self.derive(node, index)
        return self._known.get((node, index))

    def at_most(self, a: Dim, b: Dim) -> bool:
        return algebra.at_most(a, b)

    def derive(self, node: Node, index: Index) -> Element:
        match node.op:
            case Full(value=value):
                return _exact(value, node.type.dtype) if isinstance(value, Expr) else value
            case Iota():
                return index[0]
            case View() as view if len(self._known) < MAX_VISITS // 2:
                return self.element(node.inputs[0], view.source_index(index, node.inputs[0].type.shape))
            case Concat(axis=axis):
                return self._piece(node.inputs, axis, index)
            case Pointwise("where"):
                return self._choice(node, index)
            case Pointwise() | Cast():
                return self._apply(node, [self.element(operand, index) for operand in node.inputs])
        return None

    def _piece(self, pieces: Sequence[Node], axis: int, index: Index) -> Element:
        for count, piece in enumerate(pieces[:MAX_VISITS], 1):
            position, size = index[axis], piece.type.shape[axis]
            if count == len(pieces) or self.at_most(position + 1, size):
                return self.element(piece, index)
            index = replaced(index, axis, position - size)
            if self.at_most(size, position):
                continue
            if size != 1 or count + 1 != len(pieces) or not isinstance(position, Var):
                return None
            # A single first element may fit the formula of the rest, as -1 does before 0, 1, 2.
            first = self.element(piece, replaced(index, axis, 0))
            rest = self.element(pieces[-1], index)
            agrees = isinstance(rest, Expr) and algebra.substitute(rest, {position: 0}) == first
            return rest if agrees else None
        return None

    def _choice(self, node: Node, index: Index) -> Element:
        condition = self.element(node.inputs[0], index)
        return None if condition is None else self.element(node.inputs[1 if condition else 2], index)

    def _apply(self, node: Node, operands: list[Any]) -> Element:
        if all(map(scalars.is_number, operands)):
            return evaluate_numbers(node, operands)
        function, dtype = function_of(node), node.type.dtype
        if function is None:
            return _exact(scalars.cast(operands[0], dtype), dtype)
        if function in ("div", "fmod") and not (isinstance(operands[1], Dim) and lower(operands[1]) > 0):
            return UNKNOWN
        return _exact(
            scalars.apply(function, node.inputs[0].type.dtype, *operands, at_most=self.at_most), dtype
        )


def evaluate_numbers(node: Node, numbers: Sequence[float]) -> float | None:
    """What a pointwise node gives for one number from each operand."""
    tensors = [torch.tensor(value, dtype=each.type.dtype) for value, each in zip(numbers, node.inputs)]
    try:
        return node.op.evaluate(*tensors).item()
    except RuntimeError:  # An integer division by zero, or a dtype that torch cannot compute in.
        return None


def _exact(element: Element, dtype: torch.dtype) -> Element:
    """Keeps an expression only where `dtype` provably neither wraps nor rounds it."""
    is_exact = isinstance(element, bool) or (isinstance(element, Dim) and scalars.fits(element, dtype))
    return element if is_exact else UNKNOWN
