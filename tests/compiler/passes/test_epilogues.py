import pytest
import torch
import torch.nn.functional as F

from tests.compiler.passes.support import assert_close, error, nodes_of, steps, traced, weight_bytes, weights
from tritonexec.compiler.passes import optimise
from tritonexec.ir.primitives import Matmul, Pointwise
from tritonexec.ir.primitives.reference import evaluate


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("groups", "shape"), [(1, (2, 8, 9, 9)), (4, ("b", 8, "h", "w")), (8, ("b", 8, 9, 9))]
)
def test_batch_norm_folds_into_a_convolution(dtype, groups, shape):
    x, w = torch.randn(2, 8, 9, 9).to(dtype), torch.randn(16, 8 // groups, 3, 3).to(dtype)
    bias, *norm = (torch.rand(5, 16) + 0.1).to(dtype)

    def function(g, x):
        return x.conv2d(g.constant(w), g.constant(bias), 2, 1, 1, groups).batch_norm(*map(g.constant, norm))

    def eager(dtype):
        return F.batch_norm(
            F.conv2d(x.to(dtype), w.to(dtype), bias.to(dtype), 2, 1, 1, groups),
            *(each.to(dtype) for each in norm),
        )

    graph = optimise(traced(function, x, x0=shape))
    assert not nodes_of(graph, Pointwise) and len(weights(graph)) == 2
    exact = eager(torch.float64)
    assert error(evaluate(graph, [x])[0], exact) < 1.5 * error(eager(dtype), exact)


CASES = {
    "row": (lambda y, c: c(6) + y, []),
    "chain": (lambda y, c: ((y - c(6)) / (c(6) + 4) * 0.5 + 1).relu(), ["maximum"]),
    "through_views": (lambda y, c: y.reshape(6, 2, 3).permute(1, 0, 2) * c(2, 1, 3), []),
    "column": (lambda y, c: y * c(6, 1), ["mul"]),
    "transposed": (lambda y, c: y.T + c(6), ["add"]),
    "rows_mixed_in": (lambda y, c: y.reshape(4, 9) + c(9), ["add"]),
    "reversed": (lambda y, c: c(6) - y, ["sub"]),
    "second_user": (lambda y, c: (y * c(6), y), ["mul"]),
    "infinite": (lambda y, c: y * (c(6) / 0), ["mul"]),
    "narrowed": (lambda y, c: y.to(torch.float16).to(torch.float32) + c(6), ["add"]),
}


@pytest.mark.parametrize("name", CASES)
def test_only_what_is_the_same_in_every_row_folds(name):
    epilogue, left = CASES[name]
    x, w = torch.randn(6, 5), torch.randn(5, 6)
    graph = traced(lambda g, x: epilogue(x @ g.constant(w), lambda *shape: g.constant(torch.randn(shape))), x)
    assert [node.op.function for node in nodes_of(optimise(graph), Pointwise)] == left
    assert_close(graph, optimise(graph), x)


def test_a_bias_folds_whatever_the_right_operand_is():
    a, b, bias = torch.randn(3, 4, 5), torch.randn(3, 5, 6), torch.randn(6)
    graph = optimise(
        traced(lambda g, a, b: (a @ b + g.constant(bias)) * 2, a, b, x0=("n", 4, 5), x1=("n", 5, 6))
    )
    assert len(nodes_of(graph, Matmul)[0].inputs) == 3 and "add" not in steps(graph)
    torch.testing.assert_close(evaluate(graph, [a, b])[0], (a @ b + bias) * 2)


@pytest.mark.parametrize(("size", "scale"), [(300, 1000), (1e-3, 1e-4)])
def test_a_scale_that_half_weights_cannot_take_stays_outside(size, scale):
    x, w = (torch.randn(4, 8) / size / 10).half(), (torch.randn(8, 8) * size).half()
    graph = traced(lambda g, x: x @ g.constant(w) * scale, x)
    assert "mul" in steps(optimise(graph))
    assert_close(graph, optimise(graph), x)


def test_a_shared_weight_is_not_copied_to_scale_it():
    x, w = torch.randn(4, 8), torch.randn(8, 8)
    graph = traced(lambda g, x: (x @ g.constant(w) * 2) @ g.constant(w) * 3, x)
    assert weight_bytes(optimise(graph)) == w.nbytes
    assert_close(graph, optimise(graph), x)


def test_prefill_and_decode_name_their_weights_alike():
    def names(rows, scale):
        def function(g, x):
            return x.linear(g.constant(torch.randn(8, 4), "w"), g.constant(torch.randn(8), "b")) * scale

        return set(weights(optimise(traced(function, torch.ones(1, rows, 4)))))

    assert names(1, 2) == names(9, 2) and names(1, 2).isdisjoint(names(1, 3))


def test_a_float32_weight_is_not_scaled_into_underflow():
    x, w = torch.randn(4, 8) * 1e30, torch.randn(8, 8) * 1e-30
    (got,) = evaluate(optimise(traced(lambda g, x: x @ g.constant(w) * 1e-20, x)), [x])
    assert error(got, x @ w * 1e-20) < 1e-6
