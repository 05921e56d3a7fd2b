"""The rewrites for long axes, where the length is a symbol and its bucket's largest chose the rewrite."""

import pytest
import torch
import torch.nn.functional as F

import tritonexec as tx

N = "n"


def attend(q, k, v):
    if isinstance(q, torch.Tensor):
        return F.scaled_dot_product_attention(q, k, v)
    return q.scaled_dot_product_attention(k, v)


CASES = {
    "split sum": (lambda x: (x.sum(-1), x.argmin(-1)), (32_769, 50_001), [(2, N)]),
    "split softmax": (lambda x: x.softmax(-1), (131_073, 200_000), [(1, N)]),
    "split keys": (attend, (2049, 4001), [(1, 2, 1, 16), (1, 2, N, 16), (1, 2, N, 16)]),
    "split depth": (lambda x, w: (x @ w).amax(-1), (17, 63), [(N, 1024), (1024, 48)]),
    "top-k in rounds": (lambda x: tuple(x.topk(3)), (257, 511), [(2, N)]),
    "scan in passes": (lambda x: x.double().cumsum(-1), (16_385, 30_001), [(2, N)]),
    "ragged stream": (lambda x: x * 2, (65_537, 131_072), [(N,)]),
}


@pytest.mark.parametrize("tiles", [None, pytest.param("sm_90", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", CASES)
def test_both_ends_of_a_bucket_are_right(name, tiles, device, monkeypatch):
    if tiles:
        monkeypatch.setenv("TRITONEXEC_TILES", tiles)
    function, lengths, shapes = CASES[name]
    g = tx.GraphBuilder()
    result = function(*(g.input(f"x{i}", shape, torch.float32) for i, shape in enumerate(shapes)))
    executor = tx.compile(g.build(*(result if isinstance(result, tuple) else [result])), device=device)
    for length in lengths:
        inputs = [torch.randn([length if size == N else size for size in shape]) for shape in shapes]
        torch.testing.assert_close(
            executor(*inputs), function(*inputs), check_device=False, rtol=1e-4, atol=1e-4
        )
    assert len(executor.program.plans) == 1
