"""Attention whose scores are capped by `tanh`, as Gemma 2 spells it, through the kernels."""

import pytest
import torch

import tritonexec as tx
from tests.frontends.torch.checks import check_calls


def capped(q, k, v, keep):
    scores = (q @ k.mT * 0.5 / 3).tanh() * 3
    return scores.masked_fill(~keep, torch.finfo(q.dtype).min).softmax(-1) @ v


@pytest.mark.parametrize(
    ("rows", "keys", "dtype"),
    [(37, 70, torch.float32), (1, 2100, torch.float32), (5, 9, torch.float64)],
    ids=["flash", "split keys", "float64"],
)
def test_it_matches_eager(rows, keys, dtype, device, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")

    def operands():
        floats = (torch.randn(1, 2, length, 16, dtype=dtype) for length in (rows, keys, keys))
        return *floats, torch.rand(rows, keys) > 0.3

    check_calls(tx.compile(capped, operands(), device=device), capped, [operands()], device)
