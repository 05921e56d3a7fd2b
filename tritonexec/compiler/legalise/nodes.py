"""Shorthand for the rewrites of this package. A new node has the origin and device of its first operand."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

import torch

from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Cast, Expand, Full, Iota, Pad, Permute, Pointwise, Reshape, Slice, View
from tritonexec.ir.symbolic.expr import Dim, Index
from tritonexec.ir.types import TensorType


def reshape(x: Node, shape: Index) -> Node:
    return x if x.type.shape == shape else x.derive(Reshape(shape), x)


def cast(x: Node, dtype: torch.dtype) -> Node:
    return x if x.type.dtype == dtype else x.derive(Cast(dtype), x)


def move(x: Node, source: int, destination: int) -> Node:
    order = [axis for axis in range(x.type.rank) if axis != source % x.type.rank]
    order.insert(destination % x.type.rank, source % x.type.rank)
    return x if order == sorted(order) else x.derive(Permute(tuple(order)), x)


def spread(x: Node, axis: int, size: Dim) -> Node:
    """Inserts an axis along which `x` repeats."""
    axis %= x.type.rank + 1
    before, after = x.type.shape[:axis], x.type.shape[axis:]
    x = reshape(x, (*before, 1, *after))
    return x if size == 1 else x.derive(Expand((*before, size, *after)), x)


def select(x: Node, axis: int, position: int) -> Node:
    axis %= x.type.rank
    return reshape(x.derive(Slice(axis, position, 1), x), x.type.shape[:axis] + x.type.shape[axis + 1 :])


def full(like: Node, value: Dim | float, result: TensorType | None = None) -> Node:
    return like.derive(Full(result or like.type, value))


def positions(like: Node, axis: int) -> Node:
    """Each element's position along `axis`, in the shape of `like`."""
    shape, axis = like.type.shape, axis % like.type.rank
    line = reshape(
        like.derive(Iota(shape[axis])), tuple(size if i == axis else 1 for i, size in enumerate(shape))
    )
    return line.derive(Expand(shape), line)


def apply(function: str, first: Node, *others: Node | Dim | float) -> Node:
    like = next((each for each in reversed(others) if isinstance(each, Node)), first)
    return first.derive(
        Pointwise(function), first, *(x if isinstance(x, Node) else full(like, x) for x in others)
    )


def fold(function: str, nodes: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, function), nodes)


def pad_to(x: Node, axis: int, size: Dim, fill: float) -> Node:
    axis %= x.type.rank
    after = tuple(size - old if i == axis else 0 for i, old in enumerate(x.type.shape))
    if after[axis] == 0:
        return x
    return x.derive(Pad((0,) * x.type.rank, after), x, full(x, fill, TensorType((), x.type.dtype)))


def in_chunks(x: Node, axis: int, chunks: Dim, length: Dim, fill: float) -> Node:
    """Makes `axis` into two, `[chunks, length]`, and pads it to fit."""
    axis %= x.type.rank
    shape = x.type.shape
    return reshape(
        pad_to(x, axis, chunks * length, fill), (*shape[:axis], chunks, length, *shape[axis + 1 :])
    )


def views_behind(x: Node) -> Iterator[Node]:
    while isinstance(x.op, View):
        yield x
        (x,) = x.inputs
