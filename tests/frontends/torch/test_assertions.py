"""Assertions about the values in tensors. PYTEST_DONT_REWRITE: torch knows an `assert` by its bytecode."""

import pytest
import torch

import tritonexec as tx
from tests.frontends.torch.checks import check_calls, on


def asynchronous(x):
    torch._assert_async((x < 5).all(), "too 'large'\n")
    return x + 1


def checked(x):
    torch._check(x.max().long().item() < 5)
    return x[:0], x.t(), x > 0


def checked_whole(x):
    torch._check_tensor_all(x < 5)
    return x * 2


def asserted(x):
    assert x.max().long().item() < 5
    return x.softmax(1)


def equation(x):
    count = (x < 5).sum().item()
    torch._check(count == 12)
    return x * count


def two_items(x):
    small, finite = (x < 5).sum().item(), x.isfinite().sum().item()
    torch._check(small == finite)
    return x * small + finite


def against_a_size(x):
    torch._check((x < 5).sum().item() >= x.numel())
    return x.sum(1)


def beside_a_zero(x):
    return asynchronous(x), x.new_zeros(())


def beside_a_truth(x):
    return asynchronous(x), x.new_ones((), dtype=torch.bool)


def raises(ex, x, device):
    with pytest.raises(tx.Error, match=r"(the assertion .+|an assertion) failed"):
        ex(*on(device, (x,)))
        ex.synchronize()


@pytest.mark.parametrize(
    "source",
    [
        asynchronous,
        checked,
        checked_whole,
        asserted,
        equation,
        two_items,
        against_a_size,
        beside_a_zero,
        beside_a_truth,
    ],
)
def test_an_assertion_fails_where_it_does_in_torch(device, source, tmp_path):
    good, bad = torch.rand(3, 4), torch.rand(3, 4)
    bad[2, 1] = 7
    with pytest.raises((RuntimeError, AssertionError)):
        source(bad)
    compiled = tx.compile(source, (torch.rand(3, 4),), device=device)
    compiled.save(tmp_path / "model.tx")
    for ex in compiled, tx.load(tmp_path / "model.tx", device):
        raises(ex, bad, device)
        check_calls(ex, source, [(good,)], device)


def test_an_assertion_may_name_a_dynamic_size(device):
    shapes = ({0: torch.export.Dim("rows", max=64)},)
    ex = tx.compile(against_a_size, (torch.rand(3, 4),), dynamic_shapes=shapes, device=device)
    check_calls(ex, against_a_size, [(torch.rand(2, 4),), (torch.rand(9, 4),)], device)
    raises(ex, torch.rand(9, 4) + torch.eye(9, 4) * 5, device)


@pytest.mark.parametrize("rows", [None, {0: torch.export.Dim("rows", min=0, max=64)}])
def test_an_empty_output_hides_no_assertion(device, rows):
    shapes = (rows, {0: torch.export.Dim("few", min=0, max=4)})
    example = torch.rand(3, 4), torch.rand(2)
    ex = tx.compile(lambda x, y: (asynchronous(x), y * 2), example, dynamic_shapes=shapes, device=device)
    with pytest.raises(tx.Error, match="assertion"):
        ex(*on(device, (torch.full((3, 4), 7.0), torch.rand(0))))
        ex.synchronize()


def test_only_the_branch_that_is_taken_asserts(device):
    def source(x):
        return torch.cond(x.min() >= 0, asynchronous, torch.neg, (x,))

    ex = tx.compile(source, (torch.rand(2),), device=device)
    assert ex(*on(device, (torch.tensor([-1.0, 7]),))).tolist() == [1, -7]
    ex.synchronize()
    raises(ex, torch.tensor([1.0, 7]), device)
