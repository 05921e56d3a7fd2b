"""Evaluates a graph op by op in eager torch, with no fusion: what every plan must agree with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from tritonexec.ir.graph import Graph, Node, State
from tritonexec.ir.specialise import sizes_of, with_sizes
from tritonexec.utils.host import on_host

Tensors = Mapping[str, torch.Tensor]
V = TypeVar("V")


def walk_nodes(
    nodes: Sequence[Node], value_of: Callable[[Node, list[V]], V | None]
) -> Iterator[tuple[Node, V]]:
    """Yields each of `nodes`, which are in topological order, with `value_of(node, its operands' values)`.

    Where that is None, the node and all that depends on it are skipped. A value is held until its last use.
    """
    uses = Counter(operand for node in nodes for operand in node.inputs)
    values: dict[Node, V] = {}
    for node in nodes:
        if all(operand in values for operand in node.inputs):
            value = value_of(node, [values[operand] for operand in node.inputs])
            if value is not None:
                values[node] = value
                yield node, value
        uses.subtract(node.inputs)
        for each in (node, *node.inputs):
            if not uses[each]:
                values.pop(each, None)


def walk(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    state: Tensors | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Iterator[tuple[Node, torch.Tensor]]:
    """Yields each node of `graph` with its value on the CPU."""
    if sizes is None:
        sizes = sizes_of((node.type for node in graph.inputs), (x.shape for x in inputs))
    sized = with_sizes(graph, sizes)
    given = dict(zip(sized.inputs, inputs, strict=True))

    def value_of(node: Node, operands: list[torch.Tensor]) -> torch.Tensor:
        if isinstance(node.op, State) and state is not None:
            return state[node.op.name].detach().cpu()
        return (given[node] if node in given else node.op.evaluate(*operands)).detach().cpu()

    for original, (_, value) in zip(graph.nodes, walk_nodes(sized.nodes, value_of)):
        yield original, value


@on_host()
def evaluate(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    state: Tensors | None = None,
    sizes: Mapping[str, int] | None = None,
) -> list[torch.Tensor]:
    """The graph's outputs, followed by the new value of each update. Nothing is written."""
    values = {node: value for node, value in walk(graph, inputs, state, sizes) if node in graph.results}
    return [values[each.node] for each in graph.outputs] + [values[each.value] for each in graph.updates]
