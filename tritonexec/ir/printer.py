"""A graph as text, one node a line."""

from __future__ import annotations

import dataclasses
import textwrap
from collections import Counter

from tritonexec.ir.graph import Graph, Node


def node_names(graph: Graph) -> dict[Node, str]:
    """A source op's result has the op's name; its other nodes are numbered `name.1`, `name.2`."""
    last = {node.origin.name: node for node in graph.nodes}
    steps: Counter[str] = Counter()
    names = {}
    for node in graph.nodes:
        name = node.origin.name
        while node is not last[node.origin.name] and name in last:
            steps[node.origin.name] += 1
            name = f"{node.origin.name}.{steps[node.origin.name]}"
        names[node] = name
    return names


def format_graph(graph: Graph) -> str:
    names, bodies = node_names(graph), dict[Graph, str]()

    def call(node: Node) -> str:
        op = node.op
        fields = {each.name: getattr(op, each.name) for each in dataclasses.fields(op) if each.repr}
        head = fields.pop("function", type(op).__name__.lower())
        for key, value in fields.items():
            if isinstance(value, Graph):
                fields[key] = bodies.setdefault(value, f"body{len(bodies)}")
        shown = [f"{key}={value}" for key, value in fields.items() if key not in ("name", "type")]
        return f"{head}({', '.join([*(names[each] for each in node.inputs), *shown])})"

    lines = [
        f"{names[node]}: {node.type} = {call(node)}" + (f"  @{node.device}" if node.device else "")
        for node in graph.nodes
    ]
    lines += [
        f"size {each.symbol} = {names[each.node]}" + ("" if each.axis is None else f".shape[{each.axis}]")
        for each in graph.measures
    ]
    lines += [f"update {names[update.target]} = {names[update.value]}" for update in graph.updates]
    lines += [f"output {output.name} = {names[output.node]}" for output in graph.outputs]
    lines += [f"{name}:\n{textwrap.indent(format_graph(body), '  ')}" for body, name in bodies.items()]
    return "\n".join(lines)
