"""A concatenation whose every piece has a dynamic length of its own."""

import pytest
import torch

import tritonexec as tx


def joined(parts, shape_of, axis, device):
    """The size of the kernels' source, once the result has matched eager torch."""
    g = tx.GraphBuilder()
    rows = g.dim("rows")
    inputs = [g.input(f"x{i}", shape_of(g.dim(f"n{i}"), rows)) for i in range(parts)]
    executor = tx.compile(g.build(g.cat(inputs, axis)), device=device)
    tensors = [torch.randn(shape_of(2 + i % 5, 3)) for i in range(parts)]
    assert torch.equal(executor(*tensors).cpu(), torch.cat(tensors, axis))
    return sum(len(launch.source) for launch in executor.plan.launches)


@pytest.mark.parametrize(
    ("shape_of", "axis"),
    [(lambda n, rows: (n, 4), 0), (lambda n, rows: (n, rows), 0), (lambda n, rows: (rows, n), 1)],
    ids=["static rows", "dynamic rows", "last axis"],
)
def test_source_is_linear_in_the_number_of_pieces(shape_of, axis, device):
    assert joined(40, shape_of, axis, device) < 4.6 * joined(10, shape_of, axis, device)


@pytest.mark.long
def test_eight_hundred_pieces(device):
    short, long = (joined(parts, lambda n, rows: (n,), 0, device) for parts in (80, 800))
    assert long < 13 * short
