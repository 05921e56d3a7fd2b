"""Evaluates primitives before sizes have values, when a small tensor such as a shape holds expressions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tritonexec.ir.graph import Node
from tritonexec.ir.primitives.checks import static
from tritonexec.ir.primitives.indexing import Gather, Scatter
from tritonexec.ir.primitives.pointwise import Cast, Pointwise
from tritonexec.ir.primitives.reductions import COMBINERS, Reduce
from tritonexec.ir.primitives.sources import Full
from tritonexec.ir.primitives.views import Concat, Pad, View
from tritonexec.ir.specialise import has_symbols
from tritonexec.ir.symbolic import scalars
from tritonexec.ir.symbolic.expr import Expr


@dataclass(frozen=True)
class SymbolicTensor:
    """A tensor's elements in row-major order, of which some are symbolic or unknown."""

    elements: list[Any]
    shape: list[int]


Known: TypeAlias = torch.Tensor | SymbolicTensor


def evaluate_symbolically(node: Node, operands: Sequence[Known]) -> Known | None:
    """The value of `node`, or None if its shape or its attributes need sizes. It suits `walk_nodes`."""
    op = node.op
    if isinstance(op, Full) and isinstance(op.value, Expr) and not has_symbols(node.type):
        return _tensor(_repeated(scalars.cast(op.value, node.type.dtype), node), node)
    if has_symbols((op, node.type)):
        return None
    tensors = _plain(operands)
    return _tensor(_symbolic_elements(node, operands), node) if tensors is None else op.evaluate(*tensors)


def elements_of(known: Known) -> list[Any]:
    return known.elements if isinstance(known, SymbolicTensor) else known.flatten().tolist()


def _plain(operands: Sequence[Known]) -> list[torch.Tensor] | None:
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    return tensors if len(tensors) == len(operands) else None


def _repeated(element: scalars.Element, node: Node) -> list[Any]:
    return [element] * static([node.type.numel])[0]


def _tensor(elements: list[Any], node: Node) -> Known:
    shape = static(node.type.shape)
    if all(map(scalars.is_number, elements)):
        return torch.tensor(elements, dtype=node.type.dtype).reshape(shape)
    return SymbolicTensor(elements, shape)


def _symbolic_elements(node: Node, operands: Sequence[Known]) -> list[Any]:
    op = node.op
    if isinstance(op, Pointwise | Cast):
        return _mapped(node, op, operands)
    if isinstance(op, View | Pad | Concat):
        return _moved(node, operands, [])
    if isinstance(op, Gather) or (isinstance(op, Scatter) and op.combine is None):
        data = 1 if isinstance(op, Gather) else 2
        if indices := _plain(operands[data:]):
            return _moved(node, operands[:data], indices)
    if isinstance(op, Reduce) and op.kind in COMBINERS and node.type.numel == 1:
        combine = functools.partial(scalars.apply, COMBINERS[op.kind], node.type.dtype)
        return [functools.reduce(combine, elements_of(operands[0]))]
    return _repeated(scalars.UNKNOWN, node)


def _mapped(node: Node, op: Pointwise | Cast, operands: Sequence[Known]) -> list[Any]:
    """Torch computes the elements that are plain numbers, so that they round as they would in a run."""
    columns = [elements_of(each) for each in operands]
    stand_ins = [
        torch.tensor([x if scalars.is_number(x) else 1 for x in column], dtype=source.type.dtype)
        for column, source in zip(columns, node.inputs)
    ]
    results = op.evaluate(*stand_ins).tolist()
    for position, row in enumerate(zip(*columns)):
        if not all(map(scalars.is_number, row)):
            results[position] = (
                scalars.cast(row[0], op.dtype)
                if isinstance(op, Cast)
                else scalars.apply(op.function, node.inputs[-1].type.dtype, *row)
            )
    return results


def _moved(node: Node, data: Sequence[Known], indices: Sequence[torch.Tensor]) -> list[Any]:
    """An op that only moves elements is run on their positions."""
    pool: list[Any] = []
    positions = []
    for each in data:
        start = len(pool)
        pool += elements_of(each)
        positions.append(torch.arange(start, len(pool)).reshape(each.shape))
    return [pool[position] for position in node.op.evaluate(*positions, *indices).flatten().tolist()]
