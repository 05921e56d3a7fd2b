"""Rewrites from graph to graph, and the order in which they run."""

from __future__ import annotations

from collections.abc import Callable

from tritonexec.ir.graph import Graph


def optimise(
    graph: Graph, precision: str | None = None, observe: Callable[[str, Graph], None] | None = None
) -> Graph:
    return graph


def simplify(graph: Graph) -> Graph:
    return graph
