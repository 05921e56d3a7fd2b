"""Turns the host's nodes, in a graph that also uses a GPU, into a few steps that torch evaluates.

A node's level is the largest number of opaque steps (copies and custom kernels) on any path to it. The nodes
of one level on one device form a region, so no path leaves a region and comes back to it.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from tritonexec.compiler.transfers import HostProgram, OnHost
from tritonexec.ir.graph import Constant, Graph, Input, Node, Output, Stored, Update
from tritonexec.ir.primitives import Full, Iota, Opaque, Reshape, View
from tritonexec.utils.host import is_host

Region = tuple[int, str | None]


def outline_host_runs(graph: Graph) -> Graph:
    graph = _with_computed_results(graph)
    levels: dict[Node, int] = {}
    regions: dict[Node, Region] = {}
    cheap: set[Node] = set()  # Views of weights and of fills: each region that reads one makes its own.
    for node in graph.nodes:
        levels[node] = max((levels[each] for each in node.inputs), default=0) + isinstance(node.op, Opaque)
        if is_host(node.device or "") and not isinstance(node.op, Input | Stored | Opaque):
            regions[node] = (levels[node], node.device)
            of_fixed = all(each in cheap or isinstance(each.op, Constant) for each in node.inputs)
            if isinstance(node.op, Full | Iota | View) and of_fixed:
                cheap.add(node)

    def is_inside(node: Node, region: Region | None) -> bool:
        return region is not None and (node in cheap or regions.get(node) == region)

    results: dict[Region, list[Node]] = defaultdict(list)
    for node, region in regions.items():
        if node in graph.results or not all(is_inside(node, regions.get(user)) for user in graph.users[node]):
            results[region].append(node)

    new: dict[Node, Node] = {}
    sizes, serial = tuple((symbol.name, symbol) for symbol in graph.symbols), 0
    for node in sorted(graph.nodes, key=lambda node: (levels[node], node in regions)):
        if node not in regions:
            new[node] = node.rewired(new)
        elif outputs := results.pop(regions[node], None):
            piece, operands = _subgraph(outputs, partial(is_inside, region=regions[node]))
            function = HostProgram(piece, serial)
            types, inputs = tuple(each.type for each in outputs), [new[each] for each in operands]
            for position, each in enumerate(outputs):
                new[each] = each.derive(OnHost(function, types, sizes, result=position), *inputs)
            serial += 1

    return dataclasses.replace(
        graph,
        inputs=tuple(new[node] for node in graph.inputs),
        outputs=tuple(Output(each.name, new[each.node]) for each in graph.outputs),
        updates=tuple(Update(new[each.target], new[each.value]) for each in graph.updates),
    )


def _with_computed_results(graph: Graph) -> Graph:
    """An input or a weight that is itself a result needs a copy, which a region can make if it is an op."""

    def computed(node: Node) -> Node:
        is_given = is_host(node.device or "") and isinstance(node.op, Input | Stored)
        return node.derive(Reshape(node.type.shape), node) if is_given else node

    return dataclasses.replace(
        graph,
        outputs=tuple(Output(each.name, computed(each.node)) for each in graph.outputs),
        updates=tuple(Update(each.target, computed(each.value)) for each in graph.updates),
    )


def _subgraph(results: list[Node], is_inside: Callable[[Node], bool]) -> tuple[Graph, list[Node]]:
    """The graph of the nodes inside that `results` depend on, and the nodes outside that are its inputs."""
    new: dict[Node, Node] = {}
    operands: list[Node] = []
    pending = list(results)
    while pending:
        node = pending.pop()
        if node in new:
            continue
        if not is_inside(node):
            new[node] = node.derive(Input(f"operand{len(operands)}", node.type))
            operands.append(node)
        elif missing := [each for each in node.inputs if each not in new]:
            pending += [node, *missing]
        else:
            new[node] = node.rewired(new)
    outputs = tuple(Output(node.origin.name, new[node]) for node in results)
    return Graph(tuple(new[node] for node in operands), outputs), operands
