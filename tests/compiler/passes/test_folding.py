import pytest
import torch

import tritonexec as tx
from tests.compiler.passes.support import assert_identical, nodes_of, steps, traced, weight_bytes, weights
from tritonexec.builder import GraphBuilder
from tritonexec.compiler.passes import optimise
from tritonexec.ir.graph import State
from tritonexec.ir.primitives import Full, Iota
from tritonexec.ir.primitives.reference import evaluate


def test_constant_arithmetic_is_done_once():
    x, w = torch.randn(4, 8), torch.randn(8)
    graph = optimise(traced(lambda g, x: x + (g.constant(w, "w").exp() * 2).softmax(0), x))
    assert steps(graph) == ["Constant", "Reshape", "Expand", "add"]
    torch.testing.assert_close(evaluate(graph, [x])[0], x + (w.exp() * 2).softmax(0))


@pytest.mark.parametrize("rows", [4096, "n"])
def test_broadcasts_are_never_stored(rows):
    x, row, column = torch.randn(4096, 64), torch.randn(64), torch.randn(4096, 1)

    def function(g, x):
        wide = g.constant(row).expand(x.shape).sin() * 3
        given = g.constant(row.flip(0).expand(4096, 64))
        return x + wide, given, g.constant(row) + g.constant(column)

    graph = traced(function, x, x0=(rows, 64))
    assert weight_bytes(optimise(graph)) == 3 * row.nbytes + column.nbytes
    torch.testing.assert_close(evaluate(optimise(graph), [x]), evaluate(graph, [x]))


def test_a_mask_stays_a_formula_unless_it_is_uniform():
    def function(g, x):
        i = g.arange(300)
        return i.unsqueeze(1) >= i, (i.unsqueeze(1) ^ i) < 512

    graph = optimise(traced(function, torch.ones(1)))
    assert not weights(graph) and nodes_of(graph, Iota)
    assert isinstance(graph.outputs[1].node.op, Full)


def test_uniform_and_counting_constants_need_no_storage():
    tensors = [torch.ones(9, 9), torch.arange(3, 15).view(2, 6), torch.tensor([0.0, -0.0])]
    graph = traced(lambda g: [g.constant(each) for each in tensors])
    assert weight_bytes(optimise(graph)) == 8
    assert_identical(graph, optimise(graph))


def test_a_narrow_weight_is_not_stored_wide():
    w = torch.randint(-100, 100, (256, 256), dtype=torch.int8)
    graph = traced(lambda g: g.constant(w).to(torch.float32) * 0.1)
    assert weight_bytes(optimise(graph)) == w.nbytes


def test_a_weight_that_is_read_as_it_is_gets_no_second_copy():
    x, w = torch.randn(2, 128), torch.randn(128, 128)
    graph = traced(lambda g, x: (x @ g.constant(w).T, g.constant(w) * 2), x)
    assert weight_bytes(optimise(graph)) == w.nbytes


def test_state_is_not_a_constant():
    g = GraphBuilder()
    count = g.state("count", torch.zeros(4))
    g.update(count, count + 1)
    graph = optimise(g.build(count * 2))
    assert len(nodes_of(graph, State)) == 1
    assert [each[0] for each in evaluate(graph, [], {"count": torch.full((4,), 5.0)})] == [10, 6]


def test_a_bad_index_is_still_an_error():
    for index in torch.tensor([0, 9, 1]), torch.tensor([9]), torch.arange(2, 6):
        g = GraphBuilder()
        graph = optimise(g.build(g.constant(torch.randn(4)).index_select(0, g.constant(index))))
        with pytest.raises(tx.Error, match="out of range"):
            evaluate(graph, [])


def test_derived_names_follow_from_the_sources_and_the_recipe():
    def names(name, power, rows):
        graph = traced(lambda g, x: x + g.constant(torch.rand(8), name) ** power, torch.ones(rows, 8))
        return set(weights(optimise(graph)))

    assert names("w", 3, 1) == names("w", 3, 1) and names("w", 3, 5) == names("w", 3, 7) == names("w", 3, 1)
    assert names("w", 3, 5).isdisjoint(names("w", 5, 5) | names("v", 3, 5))
