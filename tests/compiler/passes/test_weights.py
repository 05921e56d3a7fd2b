import pytest
import torch

from tests.compiler.passes.support import assert_close, nodes_of, traced, weight_bytes, weights
from tritonexec.compiler.passes import optimise
from tritonexec.ir.primitives import Matmul

BRANCHES = {
    "qkv": (3, lambda q, k, v: q.scaled_dot_product_attention(k, v), [48]),
    "normed": (2, lambda q, k: (q.rms_norm(16), k.rms_norm(16)), [32]),
    "gate_and_up": (2, lambda gate, up: gate.silu() * up, [16, 16]),
    "activation": (2, lambda a, b: (a.relu(), b), [16, 16]),
    "many": (6, lambda *parts: parts, [64, 32]),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_parallel_matmuls(name):
    count, use, widths = BRANCHES[name]
    x = torch.randn(2, 5, 8)

    def function(g, x):
        biases = [g.constant(torch.randn(16)) if i != 1 else None for i in range(count)]
        return use(*(x.linear(g.constant(torch.randn(16, 8)), bias) for bias in biases))

    graph = traced(function, x, x0=(2, "n", 8))
    assert [node.type.shape[1] for node in nodes_of(optimise(graph), Matmul)] == widths
    assert_close(graph, optimise(graph), x)


def test_a_weight_with_another_reader_is_not_merged():
    x, a, b = torch.randn(3, 8, 8)
    graph = traced(
        lambda g, x: (x @ g.constant(a.clone()), x @ g.constant(b.clone()), x.exp() @ g.constant(a)), x
    )
    assert len(nodes_of(optimise(graph), Matmul)) == 3
    assert weight_bytes(optimise(graph)) == a.nbytes + b.nbytes


def test_weights_that_lie_well_are_not_copied():
    image, w = torch.randn(1, 4, 5, 5), torch.randn(6, 3)
    kernel = torch.randn(8, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    graph = traced(lambda g, x: x.conv2d(g.constant(kernel, "kernel")).linear(g.constant(w, "w")), image)
    held = weights(optimise(graph))
    assert "w" in held and {each.data_ptr() for each in held.values()} == {kernel.data_ptr(), w.data_ptr()}
    assert_close(graph, optimise(graph), image)


def test_other_weights_are_stored_with_k_fastest():
    image, kernel, w = torch.randn(1, 4, 5, 5), torch.randn(8, 4, 3, 3), torch.randn(3, 6)
    graph = traced(lambda g, x: x.conv2d(g.constant(kernel)) @ g.constant(w), image)
    held = {tuple(each.shape): each for each in weights(optimise(graph)).values()}
    assert torch.equal(held[8, 36], kernel.permute(0, 2, 3, 1).flatten(1)) and torch.equal(held[6, 3], w.T)
    assert_close(graph, optimise(graph), image)


@pytest.mark.parametrize(("precision", "itemsize"), [(None, 4), ("float16", 2)])
@pytest.mark.parametrize("copied", [False, True])
def test_tied_embeddings_are_held_once(precision, itemsize, copied):
    ids, table = torch.tensor([1, 7]), torch.randn(50, 8)
    head = table.T.contiguous() if copied else table.T
    graph = traced(lambda g, x: g.constant(table, "in").index_select(0, x) @ g.constant(head, "out"), ids)
    assert weight_bytes(optimise(graph, precision)) == table.numel() * itemsize
    assert_close(graph, optimise(graph), ids)
