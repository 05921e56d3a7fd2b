"""A user's mistake in what is traced gets a plain error, and is never called a fault in tritonexec."""

import dataclasses
from collections.abc import Mapping

import pytest
import torch
from torch import func, nn

import tritonexec as tx
from tests.frontends.torch.checks import check

X = torch.ones(2, 3)


def loss(x):
    return (x * x).sum()


class Uninitialised(nn.Module):
    def __init__(self):
        pass

    def forward(self, x):
        return x


@dataclasses.dataclass
class Unset:
    value: int = dataclasses.field(init=False)


class Unreadable(Mapping):
    def __iter__(self):
        raise ValueError("no keys")

    __len__ = __getitem__ = __iter__


@pytest.mark.parametrize(
    "source",
    [
        func.grad(loss),
        func.jacrev(loss),
        func.jacfwd(loss),
        func.functionalize(loss),
        torch.vmap(func.grad(loss)),
        func.grad(lambda x: torch.vmap(loss)(x).sum()),
        lambda x: func.vjp(loss, x)[0],
    ],
)
def test_a_transform_other_than_vmap_is_named(source):
    with pytest.raises(tx.UnsupportedError, match="only vmap"):
        tx.compile(source, (X,), device="cpu")
    assert torch.equal(func.grad(loss)(X), X * 2)


@pytest.mark.parametrize(
    ("source", "example", "message"),
    [
        (Uninitialised(), (X,), "cannot be read: AttributeError"),
        (lambda x, _: x, (X, Unset()), "'Unset' object has no attribute 'value'"),
        (lambda x, _: x, (X, Unreadable()), r"no keys\n  at .*test_mistakes.py"),
        (nn.Module(), (X,), 'missing the required "forward" function\nIf'),
        (lambda x: x + torch.ones(5), (X,), "at .*test_mistakes.py"),
        (lambda x: tx.compile(loss, (x,), device="cpu")(x), (X,), "while it is being traced"),
    ],
)
def test_a_broken_source_is_blamed(source, example, message):
    with pytest.raises((tx.GraphError, tx.UnsupportedError), match=message):
        tx.compile(source, example, device="cpu")


def test_a_gradient_that_the_source_takes_itself_is_right(device):
    def force(x):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(loss(leaf.sin()), leaf)[0]

    check(force, (2, 3), device=device)
