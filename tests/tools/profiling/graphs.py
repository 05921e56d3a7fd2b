"""Graphs that the profiler's and the debugger's tests share."""

import pytest
import torch

import tritonexec as tx


def mlp(g, x):
    """Two kernels, with a reshape between them."""
    weight = g.constant(torch.randn(16, 16, generator=torch.Generator().manual_seed(0)), "w")
    hidden = (x @ weight).named("product").exp().named("grown").reshape(-1, 4).named("folded")
    return {"y": (hidden.t() @ hidden).named("gram")}


def cache_of_two(g, x):
    """A decoder's step: the third run in a row would write past the end of the cache."""
    cache, position = g.state("cache", torch.zeros(2, 4)), g.state("position", torch.zeros(1, dtype=int))
    written = cache.index_copy(0, position, x.reshape(1, 4)).named("written")
    g.update(cache, written)
    g.update(position, position + 1)
    return written.sum(0)


def shaped_by_a_value(device):
    """An ONNX model whose graph depends on the value of its input `shape`."""
    pytest.importorskip("onnx_ir")
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 18]>
        model (float[12] x, int64[2] shape) => (float[?, ?] y) {
            grid = Reshape(x, shape)
            squares = Mul(grid, grid)
            y = Softmax(squares)
        }""")
    return tx.compile(model, device=device)
