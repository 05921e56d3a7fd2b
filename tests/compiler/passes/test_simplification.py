import math
import random

import pytest
import torch

from tests.compiler.passes.support import assert_identical, nodes_of, steps, traced
from tritonexec.builder import GraphBuilder
from tritonexec.compiler.passes import simplify
from tritonexec.compiler.passes.constants import gather_constants
from tritonexec.compiler.passes.folding import fold_constants
from tritonexec.ir.primitives import Gather, Pointwise, Scan
from tritonexec.ir.specialise import with_sizes
from tritonexec.ir.symbolic.expr import Symbol

SPECIAL = torch.tensor([[0.0, -0.0, math.nan, math.inf], [-math.inf, 1e-40, 70000.0, -1.2345]])
HALF, INT = torch.float16, torch.int64

REWRITES = {
    "reshapes": (lambda g, x: x.reshape(8).reshape(4, 2).reshape(2, 4), []),
    "permutes": (lambda g, x: x.T.T, []),
    "unit_permute": (lambda g, x: x.reshape(1, 8).T, ["Reshape"]),
    "slices": (lambda g, x: x[:, 1:][:, ::2].flip(1), ["Slice"]),
    "flips": (lambda g, x: x.flip(1).flip(1), []),
    "piece": (lambda g, x: g.cat([x.exp(), x], 1)[:, 4:], []),
    "rejoined": (lambda g, x: g.cat(x.split(2, 1), 1), []),
    "empty_piece": (lambda g, x: g.cat([x[:0].exp(), x]), []),
    "broadcast": (lambda g, x: x.expand(3, 2, 4).reshape(3, 8).T, ["Reshape", "Expand"]),
    "neutral": (lambda g, x: (x * 1 / 1 - 0.0) + -0.0, []),
    "round_trip": (lambda g, x: x.to(torch.float64).T.to(torch.float32).T, []),
    "where": (lambda g, x: g.where(g.arange(4) >= 0, x, x.exp()), []),
    "arange_index": (lambda g, x: x.index_select(1, g.arange(1, 3)), ["Remap"]),
    "common": (lambda g, x: x.exp() * x.exp(), ["exp", "mul"]),
    "plus_zero_stays": (lambda g, x: x + 0.0, ["Full", "add"]),
    "times_zero_stays": (lambda g, x: x * 0, ["Full", "mul"]),
    "narrowing_stays": (lambda g, x: x.to(HALF).to(torch.float32), ["Cast", "Cast"]),
}


@pytest.mark.parametrize("name", REWRITES)
def test_rewrites(name):
    function, expected = REWRITES[name]
    graph = traced(function, SPECIAL)
    assert steps(simplify(graph)) == expected
    assert_identical(graph, simplify(graph), SPECIAL)


def test_zeros_of_different_sign_are_not_common():
    graph = traced(lambda g, x: (x * 0.0, x * -0.0), SPECIAL)
    assert_identical(graph, simplify(graph), SPECIAL)


def test_nothing_merges_across_virtual_devices():
    def function(g, x):
        with g.on("a"):
            first = x.exp().T
        with g.on("b"):
            return first.T, x.exp()

    graph = simplify(traced(function, SPECIAL))
    assert [node.device for node in graph.nodes[1:]] == ["a", "a", "b", "b"]


def test_a_gather_is_a_view_only_once_it_is_provably_in_range():
    table = torch.randn(8, 3)
    graph = traced(lambda g, x: g.constant(table).index_select(0, g.arange(x.shape[0])), table, x0=("n", 3))
    assert nodes_of(simplify(graph), Gather)
    narrowed = simplify(with_sizes(graph, {"n": Symbol("n", 1, 8)}))
    assert not nodes_of(narrowed, Gather)
    assert_identical(graph, narrowed, table[:5])


@pytest.mark.parametrize(("first", "scans"), [(-1, 0), (-2, 1)])
def test_counting_the_gaps_between_positions(first, scans):
    def function(g, x):
        positions = g.arange(x.shape[0])
        before = g.cat([g.full((1,), first, dtype=INT), positions])[:-1]
        return (positions - before != 1).cumsum(0), g.full((2, x.shape[0]), 3, dtype=INT).cumsum(1)

    graph = traced(function, SPECIAL, x0=("n", 4))
    assert len(nodes_of(simplify(graph), Scan)) == scans
    assert_identical(graph, simplify(graph), SPECIAL)


def test_a_count_that_wraps_is_not_taken_for_positive():
    graph = traced(lambda g, x: g.arange(200).to(torch.int8) >= 0, SPECIAL)
    assert_identical(graph, simplify(graph), SPECIAL)


def test_deep_graphs():
    g = GraphBuilder()
    x = y = g.input("x", (4,))
    for _ in range(1500):
        y = g.cat([y, x]).exp()[:4] if _ % 2 else g.cat([y, x[:1]])
    assert len(nodes_of(simplify(g.build(y[:1])), Pointwise)) == 750


def random_step(rng, g, x, others):
    axis = rng.randrange(x.ndim)
    size = x.shape[axis]
    same = rng.choice([each for each in others if each.shape == x.shape])
    count = g.arange(x.shape[-1]).to(rng.choice([INT, torch.int8, torch.float32]))
    number = rng.choice([0, 1, -0.0, 0.0, 1.0, 2, math.inf])
    dtypes = [HALF, torch.float32, torch.float64] if x.dtype.is_floating_point else [INT, torch.int8, HALF]
    choices = [
        lambda: x.permute(*rng.sample(range(x.ndim), x.ndim)),
        lambda: x.unsqueeze(axis).expand(*x.shape[:axis], rng.choice([1, 2]), *x.shape[axis:]),
        lambda: x.flatten(axis),
        lambda: x.flatten(0, axis),
        lambda: x.flip(axis),
        lambda: x.roll(1, axis),
        lambda: x.narrow(axis, size // 2, rng.choice([1, size - size // 2])),
        lambda: x.index_select(axis, g.arange(size // 2, size)),
        lambda: g.cat([x, same], axis),
        lambda: x.pad([rng.randrange(2), 0]),
        lambda: x.to(rng.choice(dtypes)),
        lambda: x + rng.choice([same, count, number]),
        lambda: x * rng.choice([same, count, number]),
        lambda: rng.choice([x, count]) - rng.choice([x, number]),
        lambda: g.where(count >= rng.choice([0, 1, 99]), x, same),
        lambda: g.where(x < same, x, number),
        lambda: x.amax(axis, keepdim=True),
    ]
    return rng.choice(choices)()


def test_random_graphs_keep_every_value():
    for seed in range(250):
        rng, g = random.Random(seed), GraphBuilder()
        values = [g.input("x", (rng.choice([2, "n"]), 4)), g.constant(SPECIAL.flip(0).T), g.arange(4)]
        values += [g.constant(torch.arange(8).view(2, 4)), g.constant(torch.ones(2, 4))]
        for _ in range(14):
            x = rng.choice(values[-3:] if rng.random() < 0.7 else values)
            values.append(random_step(rng, g, x if x.ndim < 5 else x.flatten(), [x.flatten(), *values]))
        graph = g.build(*values[-4:])
        assert_identical(graph, simplify(fold_constants(simplify(gather_constants(graph)))), SPECIAL)
