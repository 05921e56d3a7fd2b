"""Sorts and top-k against torch's stable sort, on each path: in registers, by merges, and by group maxima."""

import pytest
import torch

import tritonexec as tx
from tests.compiler.support import checked_plan
from tritonexec.ir.types import DTYPES, FLOAT8, WIDE_UNSIGNED


def awkward(shape, dtype=torch.float32):
    """Random bits, half of which are replaced by the dtype's extremes, so that there are many ties."""
    generator = torch.Generator().manual_seed(0)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    x = torch.randint(256, size, dtype=torch.uint8, generator=generator).view(dtype)
    if dtype.is_floating_point:
        extremes = [0.0, -0.0, torch.inf, -torch.inf, torch.nan, -torch.nan, 1.0, 1 + torch.finfo(dtype).eps]
    else:
        extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1]
    ties = torch.tensor(extremes, dtype=dtype)[torch.randint(len(extremes), shape, generator=generator)]
    return x.where(torch.rand(shape, generator=generator) < 0.5, ties)


def best(x, k, dim=-1, largest=True):
    return tuple(each.narrow(dim, 0, k) for each in x.sort(dim=dim, descending=largest, stable=True))


def check(x, k, device, dim=-1, largest=True):
    expected = best(x, k, dim, largest)
    return checked_plan(
        lambda x: x.topk(k, dim, largest), x, device=device, expected=expected, rtol=0, atol=0
    )


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [each for each in DTYPES if each not in WIDE_UNSIGNED + FLOAT8], ids=str)
def test_every_dtype_keeps_the_order_of_ties(dtype, largest, device):
    for k in (1, 37):
        check(awkward((3, 37), dtype), k, device, largest=largest)


@pytest.mark.parametrize("dtype", WIDE_UNSIGNED, ids=str)
def test_unsigned_integers_sort_by_their_top_bit_too(dtype, device):
    top = torch.iinfo(dtype).max
    x = torch.tensor([top, 0, top // 2 + 1, 5, top // 2], dtype=dtype)
    checked_plan(lambda x: x.argsort(), x, device=device, expected=torch.tensor([1, 3, 4, 2, 0]))


@pytest.mark.core
@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        pytest.param((9, 20), 3, torch.float16, id="in registers"),
        pytest.param((4100,), 4100, torch.bfloat16, id="merges"),
        pytest.param((2, 4500), 5, torch.float32, id="group maxima"),
    ],
)
def test_each_path(shape, k, dtype, device):
    check(awkward(shape, dtype), k, device)


@pytest.mark.parametrize(
    ("shape", "k", "dim", "dtype"),
    [
        ((2, 2), 2, 1, torch.float32),
        ((70, 300), 70, 0, torch.float32),
        ((3, 33, 5), 4, 1, torch.int64),
        ((4097, 2), 4097, 0, torch.float32),
        ((5000,), 2000, 0, torch.float64),
        ((2, 8192), 8192, 1, torch.int8),
        ((20_000,), 1100, 0, torch.float32),
        ((128_256,), 50, 0, torch.bfloat16),
        ((300_001,), 50, 0, torch.float32),
        pytest.param((65_536,), 65_536, 0, torch.float16, marks=pytest.mark.long),
        pytest.param((131_072,), 131_072, 0, torch.float32, marks=pytest.mark.long),
        pytest.param((40, 7000), 7000, 1, torch.int32, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_lengths_and_axes(shape, k, dim, dtype, device):
    check(awkward(shape, dtype), k, device, dim, largest=False)


@pytest.mark.parametrize("k", [7, 4099])
def test_the_worst_value_still_beats_padding(k, device):
    least = torch.iinfo(torch.int32).min
    rising = torch.arange(4099, dtype=torch.int32)
    check(torch.stack([torch.full_like(rising, least), rising, -rising]), k, device)


@pytest.mark.parametrize("share", [1, 3, 500])
def test_a_dynamic_length_and_k(share, device):
    g = tx.GraphBuilder()
    x = g.input("x", (2, "n"), torch.float32)
    executor = tx.compile(g.build(*x.topk(x.shape[1] // share)), device=device)
    for length in (1, 2, 16, 600, 4097, 6200, 8192):
        x = awkward((2, length))
        expected = best(x, length // share)
        torch.testing.assert_close(executor(x), expected, check_device=False, equal_nan=True, rtol=0, atol=0)


def test_what_follows_a_top_k_stays_within_its_k_elements(device):
    def route(scores, bias, table):
        values, experts = scores.topk(3)
        return (values + bias).flatten(), table[experts], values.softmax(-1), experts[:, 1]

    checked_plan(route, torch.randn(5, 20), torch.randn(5, 3), torch.randn(20), device=device)
