"""Ops that run a graph of their own, once or many times. The host drives them: see `compiler/staging.py`.

A body holds no weights and no state: all that it reads is an operand. It sees the sizes around it by name.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tritonexec.ir.graph import Graph, Measure
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.opaque import Opaque
from tritonexec.ir.symbolic.expr import Dim
from tritonexec.ir.types import TensorType


@dataclass(frozen=True)
class Control(Opaque):
    results: tuple[TensorType, ...] = field(repr=False)

    @property
    def bodies(self) -> list[Graph]:
        return [each for each in vars(self).values() if isinstance(each, Graph)]

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        for body in self.bodies:
            kinds = [(node.type.dtype, node.type.rank) for node in body.inputs]
            require(kinds == [(x.dtype, x.rank) for x in operands], "its operands do not fit its body")
        return self.results


@dataclass(frozen=True)
class Branch(Control):
    """Runs one side, which takes all the operands. Text in place of a side says why it cannot run."""

    condition: Dim
    then: Graph | str
    otherwise: Graph | str


@dataclass(frozen=True)
class Loop(Control):
    """Runs `body` up to `count` times. Each trip's first `carried` outputs become the next one's operands.

    The results are the last of those, and then the body's other outputs, stacked. If the loop is
    `conditional`, the body has one more output at the end, which says whether to go on.
    """

    count: Dim
    body: Graph
    carried: int
    conditional: bool


def all_measures(graph: Graph) -> Iterator[Measure]:
    """The measures of `graph`, and then those of its bodies."""
    yield from graph.measures
    ops = (node.op for node in graph.nodes)
    for body in dict.fromkeys(body for op in ops if isinstance(op, Control) for body in op.bodies):
        yield from all_measures(body)
