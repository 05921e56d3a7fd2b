"""How much code it takes to compute a value inline, and the limits that keep a kernel compilable."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Concat, Expand, Gather, Pad, Pointwise, Remap, Reshape, View
from tritonexec.ir.primitives.pointwise import Cast
from tritonexec.ir.symbolic.expr import Dim, Index
from tritonexec.ir.symbolic.indices import product

MAX_STEPS = 1024  # Triton's compile time grows faster than the length of a kernel.
MAX_LOADS = 160  # With the stores, this keeps the parameters within CUDA's 4 KB.
MAX_FOLDS = (
    32  # Each roll, and each merge of permuted or sliced axes, can nest its divisions one level deeper.
)


@dataclass(frozen=True)
class FusionCost:
    steps: frozenset[Node] = frozenset()
    loads: frozenset[tuple[Node, int]] = frozenset()  # A stored value, and a hash of the views it is read by.
    folds: int = 0
    scrambled: bool = False  # Whether the next reshape is a fold.

    @staticmethod
    def of_stored(node: Node) -> FusionCost:
        return FusionCost(loads=frozenset([(node, 0)]))

    @staticmethod
    def union(parts: Sequence[FusionCost]) -> FusionCost:
        if len(parts) == 1:
            return parts[0]
        return FusionCost(
            frozenset().union(*(part.steps for part in parts)),
            frozenset().union(*(part.loads for part in parts)),
            max((part.folds for part in parts), default=0),
            any(part.scrambled for part in parts),
        )

    @staticmethod
    def of(node: Node, operands: Sequence[FusionCost]) -> FusionCost:
        op = node.op
        if isinstance(op, View | Pad | Concat | Gather):
            operands = [part.seen_through(node, position) for position, part in enumerate(operands)]
        total = FusionCost.union(operands)
        if isinstance(op, View) or not node.inputs:
            return total
        scrambled = total.scrambled or not isinstance(op, Pointwise | Cast)
        return FusionCost(total.steps | {node}, total.loads, total.folds, scrambled)

    def seen_through(self, node: Node, position: int) -> FusionCost:
        op = node.op
        if isinstance(op, Reshape):  # It reads the same elements in the same order.
            if _boundaries(node.inputs[0].type.shape) <= _boundaries(op.shape):  # Splits take no division.
                return self
            return FusionCost(self.steps, self.loads, self.folds + self.scrambled, False)
        view = hash((op, position, node if isinstance(op, Gather) else None))
        loads = frozenset((source, hash((path, view))) for source, path in self.loads)
        scrambles = self.scrambled or not isinstance(op, Expand)
        return FusionCost(
            self.steps, loads, self.folds + isinstance(op, Remap), scrambles and bool(loads or self.steps)
        )

    @property
    def sources(self) -> set[Node]:
        return {source for source, _ in self.loads}

    @property
    def size(self) -> float:
        """As a share of the limit. Reading one value through several views repeats the steps between."""
        repeats = len(self.loads) / len(self.sources) if self.loads else 1
        return max(
            len(self.steps) * repeats**0.5 / MAX_STEPS, len(self.loads) / MAX_LOADS, self.folds / MAX_FOLDS
        )


def _boundaries(shape: Index) -> set[Dim]:
    return {product(shape[:end]) for end in range(len(shape) + 1)}
