"""Ops that move elements without computing. They become index arithmetic in a neighbour's kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from tritonexec.ir.graph import Node, Op
from tritonexec.ir.primitives.checks import require, require_axes, static
from tritonexec.ir.symbolic.algebra import at_most, below, evaluate, substitute
from tritonexec.ir.symbolic.expr import Dim, Expr, Index, Var, variables_of
from tritonexec.ir.symbolic.indices import Condition, at_least, flatten, less, product, unflatten
from tritonexec.ir.types import TensorType


@dataclass(frozen=True)
class View(Op):
    """Each element of the result is one element of the operand."""

    def source_index(self, index: Index, source: Index) -> Index:
        """Where, in an operand of shape `source`, the result's element at `index` lies."""
        raise NotImplementedError

    def result_index(self, index: Index, source: Index) -> Index | None:
        """The inverse of `source_index`, for a view that is one-to-one."""
        return None


@dataclass(frozen=True)
class Reshape(View):
    shape: Index

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        result = TensorType(self.shape, x.dtype)
        # Symbolic counts can agree without being provably equal, as `n` and `n // 2 * 2` do for even n.
        fits = not below(x.numel, result.numel) and not below(result.numel, x.numel)
        require(fits, f"cannot reshape {list(x.shape)} to {list(self.shape)}")
        return result

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].reshape(static(self.shape))

    def source_index(self, index: Index, source: Index) -> Index:
        return _regroup(index, self.shape, source)

    def result_index(self, index: Index, source: Index) -> Index:
        return _regroup(index, source, self.shape)


def _regroup(index: Index, old: Index, new: Index) -> Index:
    """Reshapes an index, separately for each group of axes that merge or split, to keep it simple."""
    ends = {product(new[:end]): end for end in range(len(new) + 1)}
    result: Index = ()
    start = 0
    for stop in range(1, len(old) + 1):
        end = len(new) if stop == len(old) else ends.get(product(old[:stop]))
        if end is not None:
            result += unflatten(flatten(index[start:stop], old[start:stop]), new[len(result) : end])
            start = stop
    return result + (0,) * (len(new) - len(result))


@dataclass(frozen=True)
class Permute(View):
    order: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(sorted(self.order) == list(range(x.rank)), f"{list(self.order)} does not permute {x}")
        return TensorType(tuple(x.shape[axis] for axis in self.order), x.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].permute(self.order)

    def source_index(self, index: Index, source: Index) -> Index:
        return tuple(index[self.order.index(axis)] for axis in range(len(source)))

    def result_index(self, index: Index, source: Index) -> Index:
        return tuple(index[axis] for axis in self.order)


@dataclass(frozen=True)
class Expand(View):
    """Repeats axes of size 1. The rank stays."""

    shape: Index

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        fits = x.rank == len(self.shape) and all(old in (1, new) for old, new in zip(x.shape, self.shape))
        require(fits, f"cannot expand {list(x.shape)} to {list(self.shape)}")
        return TensorType(self.shape, x.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].expand(static(self.shape))

    def source_index(self, index: Index, source: Index) -> Index:
        return tuple(0 if size == 1 else i for i, size in zip(index, source))


@dataclass(frozen=True)
class Slice(View):
    """`length` elements along one axis, from `start`. A negative step goes backwards."""

    axis: int
    start: Dim
    length: Dim
    step: int = 1

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require_axes([self.axis], x.rank)
        require(self.step != 0, "a slice's step cannot be 0")
        ends = self.start, self.start + (self.length - 1) * self.step
        outside = any(below(end, 0) or at_most(x.shape[self.axis], end) for end in ends)
        require(at_most(self.length, 0) or not outside, f"the slice leaves axis {self.axis} of {x}")
        return TensorType(replaced(x.shape, self.axis, self.length), x.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        start, length = static([self.start, self.length])
        if length == 0:
            return operands[0].narrow(self.axis, 0, 0)
        first, last = sorted([start, start + (length - 1) * self.step])
        taken = operands[0][(slice(None),) * self.axis + (slice(first, last + 1, abs(self.step)),)]
        return taken if self.step > 0 else taken.flip(self.axis)

    def source_index(self, index: Index, source: Index) -> Index:
        return replaced(index, self.axis, self.start + index[self.axis] * self.step)


@dataclass(frozen=True)
class Remap(View):
    """Any other view: a roll, a repeat, a reflection, sliding windows.

    `index` gives the operand's index in the variables of `loop_index(shape)`, and stays in range.
    """

    shape: Index
    index: Index

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(len(self.index) == x.rank, f"{list(self.index)} does not index {x}")
        return TensorType(self.shape, x.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        (x,), shape = operands, static(self.shape)
        if 0 in shape:
            return x.new_empty(shape)
        ranges = {
            f"i{axis}": torch.arange(size, device=x.device).view(-1, *[1] * (len(shape) - axis - 1))
            for axis, size in enumerate(shape)
        }
        return x[tuple(evaluate(each, ranges) for each in self.index)].expand(shape)

    def source_index(self, index: Index, source: Index) -> Index:
        values = {var: index[int(var.name[1:])] for var in variables_of(Var, *self.index)}
        memo: dict[Expr, Dim] = {}
        return tuple(substitute(each, values, memo) for each in self.index)


@dataclass(frozen=True)
class Packed(View):
    """The operand itself, stored dense and row-major for the kernel that reads it."""

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0]

    def source_index(self, index: Index, source: Index) -> Index:
        return index


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds the first operand with the second, which has rank 0. No amount is negative."""

    before: Index
    after: Index

    def infer(self, *operands: TensorType) -> TensorType:
        x, fill = operands
        require(len(self.before) == len(self.after) == x.rank, f"the padding does not match {x}")
        require(not any(below(each, 0) for each in self.before + self.after), "padding cannot be negative")
        require(fill == TensorType((), x.dtype), f"cannot pad {x} with {fill}")
        return TensorType(tuple(map(sum, zip(self.before, x.shape, self.after))), x.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        x, fill = operands
        before, after = static(self.before), static(self.after)
        padded = fill.to(x.device).expand(list(map(sum, zip(before, x.shape, after)))).clone()
        padded[tuple(slice(start, start + size) for start, size in zip(before, x.shape))] = x
        return padded


@dataclass(frozen=True)
class Concat(Op):
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        require(operands, "there is nothing to concatenate")
        first = operands[0]
        require_axes([self.axis], first.rank)
        for x in operands:
            fits = x.rank == first.rank and replaced(x.shape, self.axis, 0) == replaced(
                first.shape, self.axis, 0
            )
            require(fits and x.dtype == first.dtype, f"cannot join {first} and {x} along axis {self.axis}")
        return TensorType(
            replaced(first.shape, self.axis, sum(x.shape[self.axis] for x in operands)), first.dtype
        )

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return torch.cat(operands, self.axis)

    def pieces_at(
        self, index: Index, operands: Sequence[TensorType]
    ) -> Iterator[tuple[int, Index, list[Condition | bool]]]:
        """Each operand that may hold this element, the index there, and the conditions for its two ends."""
        position, total = index[self.axis], sum(x.shape[self.axis] for x in operands)
        start: Dim = 0
        for which, x in enumerate(operands):
            end = start + x.shape[self.axis]
            inside = [start == 0 or at_least(position, start), end == total or less(position, end)]
            if end != start and False not in inside:
                yield which, replaced(index, self.axis, position - start), inside
            start = end


def under_reshapes(node: Node) -> Node:
    while isinstance(node.op, Reshape):
        (node,) = node.inputs
    return node


def replaced(values: Index, axis: int, value: Dim) -> Index:
    return (*values[:axis], value, *values[axis + 1 :])
