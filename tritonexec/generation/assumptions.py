"""Finds, in a step's graph, what a model assumes of the way that `transformers`' `generate` feeds it.

That way is the whole prompt at once, into a cache that is exactly as long as the text. A step takes a chunk
of the prompt, into a cache of fixed length. Most models cannot tell the two apart.
"""

from __future__ import annotations

import dataclasses

import torch

from tritonexec.errors import UnsupportedError
from tritonexec.ir.blame import node_label
from tritonexec.ir.graph import Graph, Input, Node, Output, State
from tritonexec.ir.primitives import Pointwise, Reduce, Reshape, Scan
from tritonexec.ir.primitives.reference import evaluate
from tritonexec.ir.specialise import map_expressions, symbols_in
from tritonexec.ir.symbolic.expr import Dim


def counts_back_from_last_key(graph: Graph, capacity: int) -> bool:
    """Whether the model takes its queries to be the last keys, as in `mask[keys - queries : keys]`."""
    sizes: set[Dim] = set()

    def note(size: Dim) -> Dim:
        sizes.add(size)
        return size

    map_expressions(tuple(node.op for node in graph.nodes), note)
    return any(capacity + shift - _chunk_length(graph) in sizes for shift in (-1, 0, 1))


def counts_within_chunk(graph: Graph) -> bool:
    """Whether the model numbers its tokens by a running count, as of those that are not the pad token."""
    scans = (node.type for node in graph.nodes if isinstance(node.op, Scan))
    return any(not x.dtype.is_floating_point and x.shape[-1] == _chunk_length(graph) for x in scans)


def with_whole_prompt(graph: Graph) -> Graph:
    """Where the model takes its largest position, as to choose RoPE's scale, it gets the whole prompt's."""
    maxima, last_position = _reductions_of_positions(graph), _input(graph, "last_position")
    for node in maxima:
        if not _is_largest_position(graph, node):
            raise UnsupportedError(
                f"{node_label(node.origin.name, node.origin.op)} combines the positions of all the tokens, "
                "so the model cannot read a prompt in chunks. Use its own `generate`, with "
                '`model.forward = torch.compile(model.forward, backend="tritonexec")`'
            )

    def rebuild(node: Node, operands: tuple[Node, ...]) -> Node:
        if not operands:
            return node
        new = dataclasses.replace(node, inputs=operands)
        if node not in maxima:
            return new
        return node.derive(Pointwise("maximum"), new, node.derive(Reshape(node.type.shape), last_position))

    return graph.map(rebuild) if maxima else graph


def reads_last_position(graph: Graph) -> bool:
    return bool(graph.users[_input(graph, "last_position")])


def _reductions_of_positions(graph: Graph) -> list[Node]:
    """The reductions over a chunk's tokens whose result depends on where the chunk is, not on its text."""
    of_position, of_text = {_input(graph, "filled")}, {_input(graph, "tokens")}
    for node in graph.nodes:
        if isinstance(node.op, State) or not of_text.isdisjoint(node.inputs):
            of_text.add(node)
        elif not of_position.isdisjoint(node.inputs):
            of_position.add(node)
    return [
        node
        for node in graph.nodes
        if node in of_position
        and isinstance(node.op, Reduce)
        and _chunk_length(graph) in symbols_in(tuple(node.inputs[0].type.shape[at] for at in node.op.axes))
    ]


def _is_largest_position(graph: Graph, node: Node) -> bool:
    if not (isinstance(node.op, Reduce) and node.op.kind == "max" and node.type.numel == 1):
        return False
    sizes = {symbol.name: 2 for symbol in graph.symbols}
    starts, filled = _input(graph, "starts"), _input(graph, "filled")
    rows = starts.type.shape[0] if isinstance(starts.type.shape[0], int) else 2
    # The second token, at slot 11 of rows that start at slot 3, has position 8.
    inputs = torch.full((rows,), 3, device="cpu"), torch.tensor(10, device="cpu")
    (largest,) = evaluate(Graph((starts, filled), (Output("largest", node),)), inputs, sizes=sizes)
    return largest.dtype == torch.int64 and int(largest) == 8


def _input(graph: Graph, name: str) -> Node:
    return next(node for node in graph.inputs if isinstance(node.op, Input) and node.op.name == name)


def _chunk_length(graph: Graph) -> Dim:
    return _input(graph, "tokens").type.shape[1]
