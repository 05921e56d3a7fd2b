"""The scaling study's awkward graphs: those on which a fusing compiler easily does more than linear work."""

from __future__ import annotations

from collections.abc import Callable

import torch

import tritonexec as tx
from bench.comparison import describe
from bench.device import compile_clock
from bench.host import TARGET
from bench.worker import Record, Study
from tritonexec.builder import reductions


def appends(steps: int) -> tx.Graph:
    """Each step appends a function of the last element, as an unrolled decoder does."""
    g = tx.GraphBuilder()
    y = g.input("y", (4,))
    for _ in range(steps):
        y = g.cat([y, y[-1:].sin()])
    return g.build(y)


def ragged_cat(parts: int) -> tx.Graph:
    """Every part has a dynamic length of its own."""
    g = tx.GraphBuilder()
    return g.build(g.cat([g.input(f"x{i}", (g.dim(f"n{i}"),)) for i in range(parts)]))


def state_chain(states: int) -> tx.Graph:
    """Each state takes a function of the old value of the one before it, as a delay line does."""
    g = tx.GraphBuilder()
    previous = g.input("x", (16,))
    for i in range(states):
        state = g.state(f"state{i}", torch.zeros(16))
        g.update(state, state * 0.5 + previous)
        previous = state
    return g.build(previous * 2)


def separable_convs(pairs: int, height: int = 1, width: int = 2) -> tx.Graph:
    """Pairs of a 1x1 and a depthwise 3x3 convolution, on a map so small that all are sums of products."""
    g, generator = tx.GraphBuilder(), torch.Generator().manual_seed(0)
    x = g.input("x", (1, 64, height, width))
    for _ in range(pairs):
        x = x.conv2d(g.constant(torch.randn(64, 64, 1, 1, generator=generator) / 8))
        x = x.conv2d(g.constant(torch.randn(64, 1, 3, 3, generator=generator)), padding=1, groups=64)
    return g.build(x)


def cummax(length: int) -> tx.Graph:
    g = tx.GraphBuilder()
    return g.build(*reductions.cummax(g.input("x", (length,)), 0))


# Each is measured at this size, and at ten times it.
SIZES: dict[Callable[[int], tx.Graph], int] = {
    appends: 20,
    ragged_cat: 80,
    state_chain: 100,
    separable_convs: 3,
    cummax: 1024,
}


def scaling(workload: str, length: int) -> Study:
    record: Record = {"workload": workload, "length": length}
    (make,) = (each for each in SIZES if each.__name__ == workload)
    with compile_clock(record):
        graph = make(length)
        plan = tx.build(graph, target=TARGET, sizes={each.name: 5 for each in graph.symbols}).plan
    yield record | {"nodes": len(graph.nodes)} | describe(plan)
