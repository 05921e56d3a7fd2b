"""Mistakes and limits are told, in tritonexec's own errors and warnings."""

import pytest
import torch
from torch.export import Dim

import tritonexec as tx
from tests.frontends.torch.checks import check_calls
from tritonexec import compiler
from tritonexec.compiler import passes

ROWS = ({0: Dim("n")},)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: x.argmax(0),
        lambda x: x.amax(0),
        lambda x: x.min(),
        lambda x: x.aminmax(dim=0),
        lambda x: x.norm(float("inf"), 0),
    ],
)
def test_an_extreme_of_no_elements_is_an_error(device, reduce):
    ex = tx.compile(reduce, (torch.ones(3, 2),), dynamic_shapes=ROWS, device=device)
    with pytest.raises((IndexError, RuntimeError)):
        reduce(torch.ones(0, 2))
    with pytest.raises(tx.BindingError, match="n = 0"):
        ex(torch.ones(0, 2))


def test_other_reductions_take_no_elements(device):
    def reduce(x):
        return x.sum(0), x.any(0), x.softmax(0), x.logsumexp(0), x.amax(1)

    ex = tx.compile(reduce, (torch.ones(3, 2),), dynamic_shapes=ROWS, device=device)
    check_calls(ex, reduce, [(torch.ones(0, 2),)], device)


def test_a_tensor_may_be_made_of_dynamic_sizes(device):
    def sizes(x):
        n, x = x.shape[0], x.to(torch.promote_types(x.dtype, torch.float64))
        return torch.tensor([n, 2]), torch.as_tensor([[n / 2], [1]]), x.new_tensor([n]), torch.tensor(n)

    ex = tx.compile(sizes, (torch.ones(3, 2),), dynamic_shapes=ROWS, device=device)
    check_calls(ex, sizes, [(torch.ones(5, 2),)], device)


def test_an_example_is_never_allocated(device):
    example = torch.empty(1 << 44, 2, device="meta")
    ex = tx.compile(torch.relu, (example,), dynamic_shapes=ROWS, device=device)
    check_calls(ex, torch.relu, [(torch.randn(5, 2),)], device)


@pytest.mark.parametrize(
    "stage", [(passes, "optimise"), (compiler, "compile_plan")], ids=lambda each: each[1]
)
def test_an_internal_failure_is_wrapped(device, monkeypatch, stage):
    monkeypatch.setattr(*stage, lambda *args, **kwargs: [][0])
    with pytest.raises(tx.Error, match=r"(?s)IndexError.*report it") as caught:
        tx.compile(torch.relu, (torch.ones(3),), dynamic_shapes=ROWS, device=device)(torch.ones(3))
    assert isinstance(caught.value.__cause__, IndexError)
