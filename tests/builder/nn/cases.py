"""Calls that mean the same in torch and in the builder, and the ways to compare the two."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import tritonexec as tx
from tritonexec.builder import OPS
from tritonexec.ir.primitives.reference import evaluate
from tritonexec.ir.types import HALVES

_GENERATOR = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=_GENERATOR)


def integers(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, dtype=dtype, generator=_GENERATOR)


def flags(*shape):
    return normal(*shape) > 0


def with_values(x, *values):
    """`x` with each of `values` in a few places."""
    places = torch.randperm(x.numel(), generator=_GENERATOR)[: max(x.numel() // 8, len(values))]
    for position, value in enumerate(values):
        x.view(-1)[places[position :: len(values)]] = value
    return x


@dataclass(frozen=True)
class Case:
    """An op by name, on tensors that become the graph's inputs and other arguments that stay."""

    name: str
    args: tuple
    kwargs: dict

    def __repr__(self):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.shape, (self.args, self.kwargs))
        return f"{self.name}{args} {kwargs}"

    def map(self, function):
        return Case(self.name, *tree_map_only(torch.Tensor, function, (self.args, self.kwargs)))

    def to(self, dtype):
        return self.map(lambda x: x.to(dtype) if x.is_floating_point() else x)

    def eager(self):
        homes = (F, torch, torch.linalg, torch.ops.aten)
        function = _EAGER.get(self.name) or next(
            getattr(m, self.name) for m in homes if hasattr(m, self.name)
        )
        return tree_leaves(function(*self.args, **self.kwargs))


_EAGER = {"safe_softmax": torch.ops.aten._safe_softmax, "index_put": torch.ops.aten.index_put}


def case(name, *args, **kwargs):
    return Case(name, args, kwargs)


def build(cases):
    """One graph that makes all the calls, and its inputs."""
    g, tensors, outputs = tx.GraphBuilder(), [], []

    def as_input(x):
        tensors.append(x)
        return g.input(f"x{len(tensors)}", x.shape, x.dtype)

    for each in cases:
        each = each.map(as_input)
        outputs += tree_leaves(OPS[each.name](*each.args, **each.kwargs))
    return g.build(*outputs), tensors


def check(cases, run=evaluate, dtype=torch.float32):
    """Compares `run(graph, inputs)` with eager torch."""
    cases = [each.to(dtype) for each in cases]
    results = iter(run(*build(cases)))
    for each in cases:
        exact = each.to(torch.float64).eager()
        for expected, truth in zip(each.eager(), exact, strict=True):
            assert_matches(next(results).cpu(), expected, truth, repr(each))
    assert next(results, None) is None


def assert_matches(actual, expected, truth, label):
    """A half type may be twice as far from the float64 result as eager is; float32 within 1e-5 of eager."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True, msg=label)
    actual, expected, truth = actual[finite], expected[finite], truth[finite]
    if not expected.is_floating_point() or not expected.numel():
        assert torch.equal(actual, expected), label
    elif expected.dtype in HALVES:
        assert (actual - truth).abs().max() <= 2 * (expected - truth).abs().max(), label
    else:
        tolerance = 1e-5 if expected.dtype == torch.float32 else 1e-12
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max(), label
