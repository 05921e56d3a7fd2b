"""A call of a user's own kernel, as graphs and their files record it. `custom/call.py` runs it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

from tritonexec.ir.graph import Graph
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.opaque import Opaque
from tritonexec.ir.types import TensorType

Attributes = tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Custom(Opaque):
    name: str
    attributes: Attributes  # The call's keywords. With the name, they are all that a file holds.
    operands: tuple[TensorType, ...] = field(repr=False)
    results: tuple[TensorType, ...] = field(repr=False)
    definition: str = field(repr=False)  # Tells apart the ops that have one name.

    takes_pointers: ClassVar[bool] = True

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(operands == self.operands, f"{self.name} was set up for operands of other types")
        return self.results


@dataclass(frozen=True)
class RecordedOp:
    """Stands in for a custom op in a pickle, which cannot hold its functions. It knows one graph's calls."""

    calls: tuple[Custom, ...]

    def primitive(self, operands: tuple[TensorType, ...], attributes: Attributes) -> Custom:
        wanted = operands, repr(attributes)
        return next(call for call in self.calls if (call.operands, repr(call.attributes)) == wanted)


def custom_calls(*graphs: Graph) -> dict[str, RecordedOp]:
    """The graphs' custom ops by name, which is how a file refers to them."""
    calls: dict[str, dict[Custom, None]] = {}
    for node in (node for graph in graphs for node in graph.nodes):
        if isinstance(node.op, Custom):
            calls.setdefault(node.op.name, {})[node.op.call] = None
    for name, each in calls.items():
        is_one_op = len({call.definition for call in each}) == 1
        require(is_one_op, f"two custom ops are named {name!r}: to save the graph, give each its own `name`")
    return {name: RecordedOp(tuple(each)) for name, each in calls.items()}
