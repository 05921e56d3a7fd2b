"""Computes, at compile time, the values that come only from constants and sizes.

It evaluates primitives and not ONNX's ops, so each op is written once and all of them fold.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tritonexec.builder import GraphBuilder, Value
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx import symbolic
from tritonexec.frontends.onnx.open_sizes import NeedsSizes
from tritonexec.ir.graph import Constant, Input, Node, topological
from tritonexec.ir.primitives import Cast, Concat, Full, Gather, Pad, Pointwise, Reduce, Scatter, View
from tritonexec.ir.primitives.checks import static
from tritonexec.ir.specialise import map_expressions
from tritonexec.ir.symbolic.expr import Dim, Expr, Symbol, variables_of
from tritonexec.ir.types import WIDE_UNSIGNED

SMALL = 64  # Values of up to this many elements are folded as they are made; larger ones, on demand.
MAX_FOLDED_ELEMENTS = 1 << 26

_COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


class NeedsValues(Exception):
    """A value is wanted at compile time, and comes from these inputs of the graph."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.wanted_by = ""
        self.steers = ""  # For control flow: which of its operands the value is.


@dataclass(frozen=True)
class Open:
    """A tensor's elements in row-major order, of which some depend on open sizes."""

    elements: list[Any]
    shape: list[int]


Known = torch.Tensor | Open


class Folder:
    def __init__(self) -> None:
        self._known: dict[Node, Known] = {}
        self._left: set[Node] = set()

    def elements(self, value: Value) -> list[Any]:
        """The numbers and sizes that `value` holds."""
        if value.node not in self._known:
            self._evaluate_all(value.node)
        elements = _elements(self._known[value.node])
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
        return result

    def _evaluate_small(self, root: Node) -> bool:
        stack = [root]
        while stack:
            node = stack[-1]
            if node in self._known or node in self._left:
                stack.pop()
            elif not _is_small(node) or any(each in self._left for each in node.inputs):
                self._left.add(node)
            elif pending := [each for each in node.inputs if each not in self._known]:
                stack += pending
            else:
                try:
                    self._evaluate(node)
                except (NeedsSizes, RuntimeError):  # A division by zero, say, which only a run may meet.
                    self._left.add(node)
        return root in self._known

    def _evaluate_all(self, root: Node) -> None:
        if self._evaluate_small(root):
            return
        nodes = topological([root])
        if inputs := [node.op.name for node in nodes if isinstance(node.op, Input)]:
            raise NeedsValues(inputs)
        for node in nodes:
            if isinstance(node.type.numel, int) and node.type.numel > MAX_FOLDED_ELEMENTS:
                raise UnsupportedError(f"a shape depends on {node.type}, which is too large to compute")
            if node not in self._known:
                self._evaluate(node)

    def _evaluate(self, node: Node) -> None:
        op, operands = node.op, [self._known[each] for each in node.inputs]
        if isinstance(op, Full) and isinstance(op.value, Expr) and not _has_symbols(node.type):
            element = symbolic.cast(op.value, node.type.dtype)
            self._known[node] = _tensor([element] * static([node.type.numel])[0], node)
        elif _has_symbols((op, node.type)):
            raise NeedsSizes
        elif tensors := _all_tensors(operands):
            self._known[node] = op.evaluate(*tensors)
        else:
            self._known[node] = _tensor(_open_elements(node, operands), node) if operands else op.evaluate()


def literal(g: GraphBuilder, tensor: torch.Tensor, name: str | None = None) -> Value:
    """A constant, which needs no storage if it has one element or none."""
    if tensor.numel() <= 1:
        return g.full(tuple(tensor.shape), tensor.item() if tensor.numel() else 0, tensor.dtype)
    return g.constant(tensor.contiguous(), name)


def vector(g: GraphBuilder, elements: Sequence[Dim | float], dtype: torch.dtype = torch.int64) -> Value:
    if all(map(symbolic.is_number, elements)):
        return literal(g, torch.tensor(elements, dtype=dtype))
    return g.cat([g.full((1,), each, dtype) for each in elements])


def _is_small(node: Node) -> bool:
    count = node.type.numel
    storable = node.type.dtype not in WIDE_UNSIGNED
    return isinstance(count, int) and count <= SMALL and storable and not isinstance(node.op, Input)


def _has_symbols(attributes: object) -> bool:
    found: list[Symbol] = []

    def note(x: Expr) -> Expr:
        found.extend(variables_of(Symbol, x))
        return x

    map_expressions(attributes, note)
    return bool(found)


def _are_expressible(elements: Sequence[Any]) -> bool:
    return all(isinstance(each, Dim | float) for each in elements)


def _all_tensors(operands: Sequence[Known]) -> list[torch.Tensor]:
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    return tensors if len(tensors) == len(operands) else []


def _elements(known: Known) -> list[Any]:
    return known.elements if isinstance(known, Open) else known.flatten().tolist()


def _tensor(elements: list[Any], node: Node) -> Known:
    shape = static(node.type.shape)
    if all(map(symbolic.is_number, elements)):
        return torch.tensor(elements, dtype=node.type.dtype).reshape(shape)
    return Open(elements, shape)


def _open_elements(node: Node, operands: Sequence[Known]) -> list[Any]:
    op = node.op
    if isinstance(op, Pointwise | Cast):
        return _mapped(node, op, operands)
    if isinstance(op, View | Pad | Concat):
        return _moved(node, operands, [])
    if isinstance(op, Gather) or (isinstance(op, Scatter) and op.combine is None):
        data = 1 if isinstance(op, Gather) else 2
        if indices := _all_tensors(operands[data:]):
            return _moved(node, operands[:data], indices)
    if isinstance(op, Reduce) and op.kind in _COMBINERS and node.type.numel == 1:
        combine = functools.partial(symbolic.apply, _COMBINERS[op.kind], node.type.dtype)
        return [functools.reduce(combine, _elements(operands[0]))]
    return [symbolic.UNDECIDED] * static([node.type.numel])[0]


def _mapped(node: Node, op: Pointwise | Cast, operands: Sequence[Known]) -> list[Any]:
    """Torch computes the elements that are plain numbers, so that they round as they would in a run."""
    columns = [_elements(each) for each in operands]
    stand_ins = [
        torch.tensor([x if symbolic.is_number(x) else 1 for x in column], dtype=source.type.dtype)
        for column, source in zip(columns, node.inputs)
    ]
    results = op.evaluate(*stand_ins).tolist()
    for position, row in enumerate(zip(*columns)):
        if not all(map(symbolic.is_number, row)):
            results[position] = (
                symbolic.cast(row[0], op.dtype)
                if isinstance(op, Cast)
                else symbolic.apply(op.function, node.inputs[-1].type.dtype, *row)
            )
    return results


def _moved(node: Node, data: Sequence[Known], indices: Sequence[torch.Tensor]) -> list[Any]:
    """An op that only moves elements is run on their positions."""
    pool: list[Any] = []
    positions = []
    for each in data:
        start = len(pool)
        pool += _elements(each)
        positions.append(torch.arange(start, len(pool)).reshape(each.shape))
    return [pool[position] for position in node.op.evaluate(*positions, *indices).flatten().tolist()]
