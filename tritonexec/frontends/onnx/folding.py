"""Computes, at compile time, the values that come only from constants and sizes.

It evaluates the primitives that ops were lowered to, so no op needs a second definition for folding.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tritonexec.builder import GraphBuilder, Value
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx.narrow import element_type, typed
from tritonexec.frontends.onnx.open_sizes import NeedsSizes
from tritonexec.ir.graph import Constant, Input, Node, State, topological
from tritonexec.ir.primitives import Full
from tritonexec.ir.primitives.partial import Known, elements_of, evaluate_symbolically
from tritonexec.ir.symbolic.expr import Dim
from tritonexec.ir.symbolic.scalars import is_number
from tritonexec.ir.types import INT4, WIDE_UNSIGNED

SMALL = 64  # Values of up to this many elements are folded as they are made; larger ones, on demand.
MAX_FOLDED_ELEMENTS = 1 << 26


class NeedsValues(Exception):
    """A value is wanted at compile time, and comes from these inputs of the graph."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.wanted_by = ""
        self.role = ""  # For control flow: "condition" or "trip count".


class Folder:
    def __init__(self) -> None:
        self._known: dict[Node, Known] = {}
        self._unfolded: set[Node] = set()

    def elements(self, value: Value) -> list[Any]:
        """The numbers and sizes that `value` holds."""
        if value.node not in self._known:
            self._evaluate_all(value.node)
        elements = elements_of(self._known[value.node])
        if not _are_expressible(elements):
            raise NeedsSizes
        return elements

    def folded(self, value: Value) -> Value:
        """`value` as a literal, if it is small and known. What computed it is then dead."""
        if isinstance(value.node.op, Constant | Full) or not self._evaluate_small(value.node):
            return value
        known = self._known[value.node]
        if isinstance(known, torch.Tensor):
            result = literal(value.builder, known)
        elif _are_expressible(known.elements):
            result = vector(value.builder, known.elements, value.dtype).reshape(value.shape)
        else:
            return value
        self._known[result.node] = known
        return typed(result, element_type(value))

    def _evaluate_small(self, root: Node) -> bool:
        stack = [root]
        while stack:
            node = stack[-1]
            if node in self._known or node in self._unfolded:
                stack.pop()
            elif not _is_small(node) or any(each in self._unfolded for each in node.inputs):
                self._unfolded.add(node)
            elif pending := [each for each in node.inputs if each not in self._known]:
                stack += pending
            else:
                try:
                    self._evaluate(node)
                except (NeedsSizes, RuntimeError):  # A division by zero, say, which only a run may meet.
                    self._unfolded.add(node)
        return root in self._known

    def _evaluate_all(self, root: Node) -> None:
        if self._evaluate_small(root):
            return
        nodes = topological([root])
        if inputs := [node.op.name for node in nodes if isinstance(node.op, Input | State)]:
            raise NeedsValues(inputs)
        for node in nodes:
            if isinstance(node.type.numel, int) and node.type.numel > MAX_FOLDED_ELEMENTS:
                raise UnsupportedError(f"a shape depends on {node.type}, which is too large to compute")
            if node not in self._known:
                self._evaluate(node)

    def _evaluate(self, node: Node) -> None:
        known = evaluate_symbolically(node, [self._known[each] for each in node.inputs])
        if known is None:
            raise NeedsSizes
        self._known[node] = known


def literal(g: GraphBuilder, tensor: torch.Tensor, name: str | None = None) -> Value:
    """A constant, which needs no storage if it has one element or none."""
    if tensor.dtype in INT4:
        stored = tensor if tensor.numel() > SMALL else tensor.view(INT4[tensor.dtype])
        return typed(g.constant(stored, name), tensor.dtype)
    if tensor.numel() <= 1:
        return g.full(tuple(tensor.shape), tensor.item() if tensor.numel() else 0, tensor.dtype)
    return g.constant(tensor.contiguous(), name)


def vector(g: GraphBuilder, elements: Sequence[Dim | float], dtype: torch.dtype = torch.int64) -> Value:
    if all(map(is_number, elements)):
        return literal(g, torch.tensor(elements, dtype=dtype))
    return g.cat([g.full((1,), each, dtype) for each in elements])


def _is_small(node: Node) -> bool:
    count = node.type.numel
    storable = node.type.dtype not in WIDE_UNSIGNED
    return isinstance(count, int) and count <= SMALL and storable and not isinstance(node.op, Input | State)


def _are_expressible(elements: Sequence[Any]) -> bool:
    return all(isinstance(each, Dim | float) for each in elements)
