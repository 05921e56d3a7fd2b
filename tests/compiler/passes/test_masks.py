import math

import pytest
import torch

from tests.compiler.passes.support import assert_close, nodes_of, traced
from tritonexec.builder import GraphBuilder
from tritonexec.compiler.passes import optimise
from tritonexec.ir.primitives import Attention
from tritonexec.ir.symbolic.expr import Symbol

MIN = torch.finfo(torch.float32).min
LOWER = torch.ones(16, 16, dtype=torch.bool).tril()
DROPPED, CAUSAL, BOTH, KEPT = (False, 3), (True, 3), (True, 4), (False, 4)


def distance(g, n):
    return g.arange(n).unsqueeze(1) - g.arange(n)


MASKS = {
    "zeros": (lambda g, n, keep: g.constant(torch.zeros(16, 16))[:n, :n], DROPPED),
    "all_true": (lambda g, n, keep: (g.arange(n) >= 0).expand(n, n), DROPPED),
    "compared": (lambda g, n, keep: distance(g, n) >= 0, CAUSAL),
    "triu": (lambda g, n, keep: g.full((n, n), -math.inf).triu(1), CAUSAL),
    "buffer": (lambda g, n, keep: g.constant(LOWER)[:n, :n], CAUSAL),
    "multiplied": (lambda g, n, keep: (1 - g.constant(LOWER.float())[:n, :n]) * MIN, CAUSAL),
    "padded": (lambda g, n, keep: (distance(g, n) >= 0) & keep, BOTH),
    "window": (lambda g, n, keep: (distance(g, n) >= 0) & (distance(g, n) < 3), BOTH),
    "strict": (lambda g, n, keep: distance(g, n) > 0, BOTH),
    "padded_with_min": (lambda g, n, keep: g.where((distance(g, n) >= 0) & keep, 0.0, MIN), KEPT),
    "one_ahead": (lambda g, n, keep: distance(g, n) >= -1, KEPT),
    "transposed": (lambda g, n, keep: g.constant(LOWER).T[:n, :n], KEPT),
    "soft": (lambda g, n, keep: g.full((n, n), -3.0).triu(1), KEPT),
    "padding": (lambda g, n, keep: keep.expand(n, n), KEPT),
}


@pytest.mark.parametrize("length", [7, Symbol("n", 1, 16)])
@pytest.mark.parametrize("name", MASKS)
def test_masks(name, length):
    mask, expected = MASKS[name]
    x, keep = torch.randn(2, 3, 7, 4), torch.tensor([0, 0, 1, 1, 1, 0, 1]).bool()

    def function(g, x, keep):
        return x.scaled_dot_product_attention(x, x, attn_mask=mask(g, length, keep))

    graph = traced(function, x, keep, x0=(2, 3, length, 4), x1=(length,))
    (attention,) = nodes_of(optimise(graph), Attention)
    assert (attention.op.causal, len(attention.inputs)) == expected
    assert_close(graph, optimise(graph), x, keep)


@pytest.mark.parametrize(
    ("rows", "offset", "expected"), [(3, 0, CAUSAL), (3, 4, KEPT), (1, 6, DROPPED), (1, 3, KEPT)]
)
def test_fewer_queries_than_keys(rows, offset, expected):
    q, k = torch.randn(2, rows, 4), torch.randn(2, 7, 4)
    mask = torch.ones(rows, 7, dtype=torch.bool).tril(offset)
    graph = traced(lambda g, q, k: q.scaled_dot_product_attention(k, k, attn_mask=g.constant(mask)), q, k)
    (attention,) = nodes_of(optimise(graph), Attention)
    assert (attention.op.causal, len(attention.inputs)) == expected
    assert_close(graph, optimise(graph), q, k)


def test_a_mask_in_state_can_change():
    g = GraphBuilder()
    x = g.input("x", (16, 4))
    graph = optimise(g.build(x.scaled_dot_product_attention(x, x, attn_mask=g.state("mask", LOWER))))
    assert [(node.op.causal, len(node.inputs)) for node in nodes_of(graph, Attention)] == [KEPT]
