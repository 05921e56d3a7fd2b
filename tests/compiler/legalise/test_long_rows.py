"""Scans and softmaxes whose few long rows are split among programs."""

import pytest
import torch

from tests.compiler.support import checked_plan


@pytest.mark.core
def test_a_running_sum(device):
    x = torch.randint(-9, 10, (33_001,), dtype=torch.int32)
    assert len(checked_plan(lambda x: x.cumsum(0), x, device=device).launches) == 3


def test_a_running_product_down_columns(device):
    x = torch.randint(2, (40_000, 3)) * 2.0 - 1
    x[35_000, 1], x[1024, 2] = 0, torch.nan
    checked_plan(lambda x: x.cumprod(0), x, device=device)


def test_an_infinity_reaches_only_what_follows_it(device):
    x = torch.ones(2, 32_768)
    x[0, 2047], x[1, 5000], x[1, 9000] = torch.inf, -torch.inf, torch.inf
    checked_plan(lambda x: x.cumsum(1), x, device=device)


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize("dim", [0, 1])
def test_exponentials_with_hidden_chunks_and_extreme_values(op, dim, device):
    x = torch.randn(7, 66_001, generator=torch.Generator().manual_seed(0)) * 5
    x[0, :50_000], x[1], x[2, 9], x[3, 60_000] = -torch.inf, -torch.inf, torch.inf, torch.nan
    x[4, :30_000] += 1000
    x[5] = torch.finfo(x.dtype).min
    x = x.movedim(1, dim).contiguous()
    expected = getattr(x.double(), op)(dim).float()
    plan = checked_plan(lambda x: getattr(x, op)(dim), x, device=device, expected=expected)
    assert len(plan.launches) == (2 if op == "logsumexp" else 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_small_probabilities_keep_their_relative_accuracy(dtype, device):
    x = (torch.randn(128_256, generator=torch.Generator().manual_seed(0)) * 3).to(dtype)
    tolerances = {"rtol": 1e-3, "atol": 6e-8} if dtype == torch.float16 else {"rtol": 5e-6, "atol": 0}
    expected = x.double().softmax(0).to(dtype)
    checked_plan(lambda x: x.softmax(0), x, device=device, expected=expected, **tolerances)
