"""Evaluates a graph op by op in eager torch, with no fusion: what every plan must agree with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch

from tritonexec.ir.graph import Graph, Node, State
from tritonexec.ir.specialise import with_sizes
from tritonexec.ir.symbolic.expr import Symbol
from tritonexec.utils.host import on_host

Tensors = Mapping[str, torch.Tensor]


def walk(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    state: Tensors | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Iterator[tuple[Node, torch.Tensor]]:
    """Yields each node of `graph` with its value on the CPU, and drops values as they go out of use."""
    if sizes is None:
        pairs = (pair for node, x in zip(graph.inputs, inputs) for pair in zip(node.type.shape, x.shape))
        sizes = {size.name: value for size, value in pairs if isinstance(size, Symbol)}
    sized = with_sizes(graph, sizes)
    values = dict(zip(sized.inputs, inputs, strict=True))
    uses = Counter(operand for node in sized.nodes for operand in node.inputs)
    for original, node in zip(graph.nodes, sized.nodes):
        if isinstance(node.op, State) and state is not None:
            values[node] = state[node.op.name]
        elif node not in values:
            values[node] = node.op.evaluate(*(values[operand] for operand in node.inputs))
        values[node] = values[node].detach().cpu()
        yield original, values[node]
        for operand in node.inputs:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]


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
