import pytest
import torch

import tritonexec as tx
from tests.compiler.passes.support import error, nodes_of, traced, weights
from tritonexec.builder import GraphBuilder
from tritonexec.compiler.passes import optimise
from tritonexec.ir.primitives import Attention, Matmul, Pointwise, Reduce
from tritonexec.ir.primitives.reference import evaluate

HALVES = [("float16", torch.float16, 3e-3), ("bfloat16", torch.bfloat16, 3e-2)]


def spelled_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred**2).mean(-1, keepdim=True) + 1e-12).sqrt()


def layer(g, x, keep):
    linear = lambda x: x.linear(g.constant(torch.randn(16, 16) / 4), g.constant(torch.randn(16)))  # noqa: E731
    mask = (1 - keep) * torch.finfo(torch.float32).min
    mixed = (linear(x) @ linear(x).mT / 4 + mask).softmax(-1) @ linear(x)
    x = spelled_norm(x + linear(mixed))
    return spelled_norm(x + linear(linear(x).gelu()))


def layer_inputs():
    return torch.randn(2, 5, 16), torch.tensor([[[1.0, 1, 1, 0, 0]], [[0, 0, 0, 0, 0]]])


@pytest.mark.parametrize(("precision", "half", "tolerance"), HALVES)
def test_tensor_cores_get_halves_and_arithmetic_stays_wide(precision, half, tolerance):
    inputs = layer_inputs()
    source = traced(layer, *inputs)
    graph = optimise(source, precision)
    assert {node.inputs[1].type.dtype for node in nodes_of(graph, Matmul | Attention)} == {half}
    assert {node.type.dtype for node in nodes_of(graph, Pointwise | Reduce)} == {torch.float32}
    assert {each.dtype for each in weights(graph).values() if each.ndim == 2} == {half}
    (got,), (want,) = evaluate(graph, inputs), evaluate(source, inputs)
    assert got.dtype == torch.float32 and error(got, want) < tolerance


def test_tf32_only_sets_flags():
    graph = optimise(traced(layer, *layer_inputs()), "tf32")
    assert {node.op.tf32 for node in nodes_of(graph, Matmul | Attention)} == {True}
    assert {node.type.dtype for node in graph.nodes} == {torch.float32}


def test_a_norm_spelled_in_half_is_computed_in_float32():
    x = (torch.randn(2, 16) * 1000).half()
    x[0] = 0
    source = traced(lambda g, x: spelled_norm(x), x)
    assert evaluate(optimise(source), [x])[0][0].isnan().all()  # As in eager torch: the epsilon rounds to 0.
    (got,) = evaluate(optimise(source, "float16"), [x])
    assert got.dtype == torch.float16 and error(got[1], spelled_norm(x[1].double())) < 1e-3


def test_what_half_cannot_hold_stays_wide():
    x, positions = torch.randn(3, 8), torch.tensor([[4097.0], [30001.0]])

    def function(g, x, positions):
        huge, tiny = g.constant(torch.randn(8, 8) * 1e6), g.constant(torch.randn(8, 8) * 1e-8)
        return x @ huge, x.exp() @ tiny, (positions @ g.constant(torch.rand(1, 4))).cos()

    source = traced(function, x, positions)
    for got, want in zip(*(evaluate(each, [x, positions]) for each in (optimise(source, "float16"), source))):
        assert error(got, want) < 2e-3


def test_state_keeps_its_type_and_its_untouched_elements():
    g, old = GraphBuilder(), torch.randn(6, 8)
    x, slot, cache = g.input("x", (1, 8)), g.input("slot", (1,), torch.int64), g.state("cache", old)
    keys = cache.index_copy(0, slot, x @ g.constant(torch.randn(8, 8)))
    g.update(cache, keys)
    graph = optimise(g.build(x.scaled_dot_product_attention(keys, keys)), "float16")
    _, new = evaluate(graph, [torch.randn(1, 8), torch.tensor([5])])
    assert new.dtype == torch.float32 and torch.equal(new[:5], old[:5])


def test_the_result_of_a_product_stays_float32(device):
    x = torch.ones(1, 1024)
    graph = traced(lambda g, x: x @ g.full((1024, 4), 128.0) / 1024, x)
    assert tx.compile(graph, device=device, precision="float16")(x).tolist() == [[128] * 4]


@pytest.mark.parametrize("has_product", [False, True])
def test_a_lookup_is_not_rounded(has_product, device):
    ids, table = torch.arange(4), 4000 + torch.arange(8.0).view(4, 2) / 2

    def function(g, ids):
        rows = g.constant(table).index_select(0, ids)
        return rows[:, 0] - 4000, rows @ g.constant(torch.eye(2)) if has_product else rows

    differences, _ = tx.compile(traced(function, ids), device=device, precision="float16")(ids)
    assert differences.tolist() == [0, 1, 2, 3]


def test_a_table_that_only_products_read_is_stored_narrow():
    x, expert = torch.randn(2, 3, 8), torch.tensor([2, 0])
    source = traced(lambda g, x, i: x @ g.constant(torch.randn(4, 8, 8)).index_select(0, i), x, expert)
    assert [each.dtype for each in weights(optimise(source, "float16")).values()] == [torch.float16]


def test_other_readers_of_a_factor_get_float32():
    x, w = torch.randn(8, 8), torch.randn(8, 8)
    source = traced(lambda g, x: (x.exp() @ g.constant(w), x.exp() - g.constant(w)), x)
    assert torch.equal(evaluate(optimise(source, "float16"), [x])[1], x.exp() - w)


def test_merging_and_folding_hide_no_small_weight_beside_a_large_one():
    x, scale = torch.randn(4, 8), torch.tensor([1, 1e-8] * 4)
    usual, small, scaled = (torch.randn(8, 8) * size for size in (1, 1e-8, 1))

    def function(g, x):
        return x @ g.constant(usual), x @ g.constant(small), x @ g.constant(scaled) * g.constant(scale)

    _, second, third = evaluate(optimise(traced(function, x), "float16"), [x])
    assert error(second, x @ small) < 2e-3 and error(third / scale, x @ scaled) < 2e-3


def test_an_unknown_precision_is_refused():
    with pytest.raises(tx.UnsupportedError, match="fp8"):
        optimise(traced(lambda g, x: x, torch.ones(1)), "fp8")
