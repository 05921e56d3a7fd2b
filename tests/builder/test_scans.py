"""Running extremes and log-sums, which the builder writes as blocks of reductions."""

import pytest
import torch

import tritonexec as tx
from tritonexec.builder.reductions import cummax, cummin, logcumsumexp
from tritonexec.ir.primitives.reference import evaluate


def scan_graph(scan, shape, dtype=torch.float32, dim=0):
    g = tx.GraphBuilder()
    results = scan(g.input("x", shape, dtype), dim)
    return g.build(*(results if isinstance(results, tuple) else [results]))


def eager(scan, x, dim=0):
    results = getattr(torch, scan.__name__)(x, dim)
    return tuple(results) if isinstance(results, tuple) else (results,)


def walk(length):
    """Columns that drift up and down, with ties, infinities and NaN."""
    steps = torch.randint(-2, 3, (length, 4), generator=torch.Generator().manual_seed(length))
    x = steps.cumsum(0).float()
    x[length // 2 :: 7, 1], x[: length // 3, 2], x[length // 2 :: 9, 3] = torch.nan, -torch.inf, torch.inf
    return x


@pytest.mark.parametrize("scan", [cummax, cummin, logcumsumexp])
def test_scans_agree_with_torch(scan, device):
    x = walk(300)
    results = tx.compile(scan_graph(scan, x.shape), device=device)(x.to(device))
    results = results if isinstance(results, tuple) else (results,)
    torch.testing.assert_close(results, eager(scan, x), equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.bool])
def test_one_graph_serves_every_length(dtype):
    graph = scan_graph(cummax, ["n", 4], dtype)
    for length in (1, 16, 17, 257, 4097):
        x = walk(length).to(dtype) if dtype.is_floating_point else walk(length).nan_to_num(0, 9, -9).to(dtype)
        torch.testing.assert_close(tuple(evaluate(graph, [x])), eager(cummax, x), equal_nan=True)


def test_the_graph_grows_with_the_logarithm_of_the_length():
    short, long = (len(scan_graph(cummax, [length]).nodes) for length in (1_000, 1_000_000))
    assert long < 2 * short
