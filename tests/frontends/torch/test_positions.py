"""Slices that start where a tensor says."""

import pytest
import torch

import tritonexec as tx
from tests.frontends.torch.checks import check_calls, on


def append(cache, new, position):
    start = position.item()
    torch._check(start >= 0)
    torch._check(start + 2 <= cache.shape[1])
    window = cache[:, start : start + 2]
    cache[:, start : start + 2] = new
    cache[1].narrow(0, start, 2)[1:].mul_(3)
    return window + 1, cache.sum(1)


def read(table, position):
    row = position.item()
    return table.select(1, row), table.narrow(1, position, 1)


def test_a_slice_at_a_position_is_read_and_written(device):
    example, *calls = ((torch.randn(3, 900), torch.randn(3, 2), torch.tensor(at)) for at in (4, 0, 7, 898))
    ex = tx.compile(append, example, device=device)
    check_calls(ex, append, calls, device, atol=1e-4, rtol=1e-4)
    assert ex.plan.arena_bytes < example[0].nbytes
    with pytest.raises(tx.Error, match="out of range"):
        ex(*on(device, (*example[:2], torch.tensor(899))))
        ex.synchronize()


def test_a_position_may_count_from_the_end(device):
    example, *calls = ((torch.randn(3, 9), torch.tensor(at)) for at in (4, 8, -1, -9))
    check_calls(tx.compile(read, example, device=device), read, calls, device)


def test_a_tensor_of_rank_0_is_an_index(device):
    def write(cache, key, position):
        cache[position] = key
        cache[None, ..., position] += 1
        cache[position, 1:, position] = 7
        cache[[0, 2], position] = key[:2]
        return cache[:, position], cache[position, position, position]

    example, *calls = ((torch.randn(3, 4, 5), torch.randn(4, 5), torch.tensor(at)) for at in (0, 2, -1))
    ex = tx.compile(write, example, device=device)
    check_calls(ex, write, calls, device)
    with pytest.raises(tx.Error, match="range"):
        ex(*on(device, (*example[:2], torch.tensor(3))))
        ex.synchronize()
