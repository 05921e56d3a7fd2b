"""One executor for each op serves several sizes, within a bucket and across buckets."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tritonexec as tx
from tests.builder.nn.cases import assert_matches, case, integers, normal
from tritonexec.builder import OPS


def image(n):
    return normal(1, 2, n, 6)


# In each call, every axis of size n is dynamic. No other axis has one of the sizes tried.
SIZES = (7, 12, 21)
CALLS = {
    "mean": lambda n: case("mean", normal(3, n), 1),
    "var": lambda n: case("var", normal(n, 3), 0),
    "argmax": lambda n: case("argmax", normal(n, n)),
    "cumsum": lambda n: case("cumsum", normal(n, 3), 0),
    "sort": lambda n: case("sort", normal(2, n)),
    "softmax": lambda n: case("softmax", normal(n, n), 1),
    "group_norm": lambda n: case("group_norm", image(n), 1),
    "linear": lambda n: case("linear", normal(2, n, 5), normal(4, 5), normal(4)),
    "matmul": lambda n: case("matmul", normal(3, n), normal(n, n)),
    "einsum": lambda n: case("einsum", "bij,ji->b", normal(2, n, 3), normal(3, n)),
    "attention": lambda n: case(
        "scaled_dot_product_attention",
        normal(1, 4, n, 8),
        *normal(2, 1, 2, n, 8),
        is_causal=True,
        enable_gqa=True,
    ),
    "conv": lambda n: case("conv2d", image(n), normal(3, 2, 3, 3), normal(3), 2, 1),
    "conv_transpose": lambda n: case("conv_transpose2d", image(n), normal(2, 3, 4, 3), None, 2, 1),
    "max_pool": lambda n: case("max_pool2d", image(n), 3, 2, 1, ceil_mode=True, return_indices=True),
    "avg_pool": lambda n: case("avg_pool2d", image(n), 2, 2, 1, ceil_mode=True, count_include_pad=False),
    "global pool": lambda n: case("adaptive_avg_pool2d", image(n), 1),
    "adaptive pool": lambda n: case("adaptive_avg_pool2d", image(n), (3, 4)),
    "upscale": lambda n: case("interpolate", image(n), scale_factor=2),
    "nearest": lambda n: case("interpolate", image(n), (9, 9)),
    "bilinear": lambda n: case(
        "interpolate", image(n), scale_factor=1.5, mode="bilinear", align_corners=True
    ),
    "index": lambda n: case("index", normal(n, 3), [integers(-n, n, n)]),
    "index_add": lambda n: case("index_add", normal(n, 3), 0, integers(0, n, n), normal(n, 3)),
}


def dynamic_graph(call, size):
    g = tx.GraphBuilder()
    n, names = g.dim("n", min=4, max=100), iter("abcd")
    call = call.map(
        lambda x: g.input(next(names), [n if each == size else each for each in x.shape], x.dtype)
    )
    return g.build(*tree_leaves(OPS[call.name](*call.args, **call.kwargs)))


@pytest.mark.parametrize("name", CALLS)
def test_a_dynamic_size(name, device):
    ex = tx.compile(dynamic_graph(CALLS[name](SIZES[0]), SIZES[0]), device=device)
    for call in map(CALLS[name], SIZES):
        results = ex(*(x for x in tree_leaves(call.args) if isinstance(x, torch.Tensor)))
        for actual, expected in zip(tree_leaves(results), call.eager(), strict=True):
            assert_matches(actual.cpu(), expected, expected, repr(call))
