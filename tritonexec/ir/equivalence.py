"""Value numbering across graphs, which tells whether two traces of one source compute the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from tritonexec.ir.graph import Graph, Input, Node, Stored
from tritonexec.ir.primitives import Pointwise
from tritonexec.ir.primitives.control import Control

# The order of these ops' operands changes nothing but rounding, also along a chain of them.
_UNORDERED = frozenset(map(Pointwise, ("add", "mul", "maximum", "minimum", "bitwise_and", "bitwise_or")))


@dataclass(frozen=True)
class Computation:
    """All that a run of a graph leaves behind. A number stands for a value."""

    outputs: tuple[int, ...]
    updates: frozenset[tuple[int | str, int]]  # By the input's position, or the state's name.
    measures: tuple[Hashable, ...]


class Numbering:
    """Gives equal numbers to values that are computed alike. Weights count as equal if their names are."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def computation(self, graph: Graph, twins: Mapping[int, int] | None = None) -> Computation:
        """`twins` has the inputs that are the same tensor as another, by position."""
        places: dict[Node, int | str] = {x: (twins or {}).get(at, at) for at, x in enumerate(graph.inputs)}
        numbers: dict[Node, int] = {}
        chains: dict[Node, Counter[int]] = {}  # The operands of each chain of one unordered op.
        for node in graph.nodes:
            key: Hashable
            if isinstance(node.op, Input | Stored):
                key = type(node.op).__name__, places.setdefault(node, node.op.name), node.type
            elif node.op in _UNORDERED:
                chains[node] = Counter()
                for operand in node.inputs:
                    chains[node].update(chains[operand] if operand.op == node.op else [numbers[operand]])
                key = node.op, frozenset(chains[node].items())
            else:
                key = self._attributes(node), *(numbers[each] for each in node.inputs)
            numbers[node] = self._numbers.setdefault(key, len(self._numbers))
        return Computation(
            tuple(numbers[each.node] for each in graph.outputs),
            frozenset((places[each.target], numbers[each.value]) for each in graph.updates),
            tuple((each.symbol, numbers[each.node], each.axis) for each in graph.measures),
        )

    def _attributes(self, node: Node) -> Hashable:
        if not isinstance(node.op, Control):
            return node.op
        return tuple(self.computation(x) if isinstance(x, Graph) else x for x in vars(node.op).values())
