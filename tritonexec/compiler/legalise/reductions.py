"""Reductions that are too short for a loop, or too few for a GPU."""

from __future__ import annotations

import dataclasses

from tritonexec.compiler.legalise.nodes import apply, fold, full, in_chunks, reshape, select, views_behind
from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Gather, Permute, Reduce, Remap
from tritonexec.ir.primitives.reductions import POSITIONAL, identity
from tritonexec.ir.symbolic.algebra import ceil_div
from tritonexec.ir.symbolic.expr import upper
from tritonexec.ir.symbolic.indices import product
from tritonexec.options import Target

MAX_UNROLLED = 64
SPLIT_LENGTH = 1 << 15
SPLIT_NORM_LENGTH = 1 << 18  # A norm takes several more launches when split, so it takes more to pay.
_MIN_CHUNK = 4096
_FUNCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def is_window(x: Node, length: object) -> bool:
    """Whether the rows of `x` are a few sliding taps. Unrolled, they vectorise across channels."""
    return (
        isinstance(length, int)
        and length <= MAX_UNROLLED
        and any(isinstance(v.op, Remap) for v in views_behind(x))
    )


def reduce(node: Node, target: Target, split_length: int = SPLIT_LENGTH) -> Node:
    assert isinstance(node.op, Reduce)
    (x,), kind = node.inputs, node.op.kind
    length = product([x.type.shape[axis] for axis in node.op.axes])
    if length in (0, 1) and kind in POSITIONAL:
        return full(node, 0)
    if length == 0:
        return full(node, identity(kind, node.type.dtype))
    if length == 1 or (kind in _FUNCTIONS and is_window(x, length)):
        rows = _as_rows(node)
        return fold(_FUNCTIONS[kind], (select(rows, -1, tap) for tap in range(upper(length))))
    chunks = min(2 * target.sm_count // upper(node.type.numel), upper(length) // _MIN_CHUNK)
    if upper(length) < split_length or chunks < 4:
        return node
    chunk = ceil_div(length, 16 * chunks) * 16
    parts = in_chunks(_as_rows(node), -1, chunks, chunk, identity(kind, x.type.dtype))
    if kind not in POSITIONAL:
        return along_last(kind, along_last(kind, parts))
    winner = along_last(kind, along_last(kind.removeprefix("arg"), parts))
    place = node.derive(Gather((*range(node.type.rank), None)), along_last(kind, parts), winner)
    return apply("add", apply("mul", winner, chunk), place)


def along_last(kind: str, x: Node) -> Node:
    return x.derive(Reduce(kind, (x.type.rank - 1,)), x)


def _as_rows(node: Node) -> Node:
    """The operand with the reduced axes as one, at the end."""
    assert isinstance(node.op, Reduce)
    (x,), axes = node.inputs, node.op.axes
    order = (*(axis for axis in range(x.type.rank) if axis not in axes), *axes)
    moved = dataclasses.replace(x.derive(Permute(order), x), origin=node.origin)
    return reshape(moved, (*node.type.shape, product([x.type.shape[axis] for axis in axes])))
