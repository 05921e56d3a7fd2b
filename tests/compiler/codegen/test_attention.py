"""Attention that skips what its mask hides, against eager torch. The emulator shows what is read."""

import math

import pytest
import torch
import torch.nn.functional as F

import tritonexec as tx
from tests.compiler.support import checked_plan, graph_of
from tests.emulation import emulate

MIN = torch.finfo(torch.float32).min


def attend(q, k, v, mask=None, **options):
    owner = F if isinstance(q, torch.Tensor) else q.builder
    return owner.scaled_dot_product_attention(q, k, v, mask, **options)


def additive(visible, hidden):
    return visible.to(torch.float32).masked_fill(~visible, hidden).masked_fill(visible, 0)


MASKS = {
    "causal": lambda queries, keys: keys <= queries,
    "window": lambda queries, keys: (keys <= queries) & (queries - keys < 150),
    "both sides": lambda queries, keys: (queries - keys).abs() <= 100,
    "sinks and a window": lambda queries, keys: (keys < 4) | ((keys <= queries) & (keys > queries - 70)),
    "documents": lambda queries, keys: queries // 130 == keys // 130,
    "nothing for early rows": lambda queries, keys: keys + 100 < queries,
}


@pytest.mark.parametrize("hidden", [None, MIN, -1e4])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] * (name == "window")) for name in MASKS]
)
def test_a_mask_made_from_positions(name, hidden, device, monkeypatch):
    def function(q, k, v, queries, keys):
        visible = MASKS[name](queries[:, None], keys)
        return attend(q, k, v, visible if hidden is None else additive(visible, hidden))

    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")
    inputs = torch.randn(200, 16), torch.randn(400, 16), torch.randn(400, 16)
    # Beside a mild fill, float32 keeps only three decimals of a score.
    tolerance = 2e-3 if hidden == -1e4 else 2e-5
    checked_plan(
        function, *inputs, torch.arange(90, 290), torch.arange(400), device=device, atol=tolerance, rtol=0
    )


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float16, marks=pytest.mark.core), torch.float32], ids=str
)
def test_huge_scores_leave_the_quick_loop(dtype, device, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")
    q, k, v = (torch.randint(-3, 4, (400, 16)).to(dtype) for _ in "qkv")
    q[300:310] *= 2.0**13
    k[:70] *= 2.0**13
    q[390, 0] = math.nan
    expected = attend(q.double(), k.double(), v.double(), is_causal=True).to(dtype)
    checked_plan(
        lambda *x: attend(*x, is_causal=True), q, k, v, device=device, expected=expected, atol=4e-3, rtol=0
    )


def decode(q, k, v, position):
    places = (torch if isinstance(q, torch.Tensor) else q.builder).arange(k.shape[2])
    return attend(q, k, v, places <= position.view(-1, 1, 1, 1), enable_gqa=True)


def decoding_inputs(context, positions):
    rows = len(positions)
    k, v = (torch.randn(rows, 2, context, 64).half() for _ in "kv")
    return torch.randn(rows, 8, 1, 64).half(), k, v, torch.tensor(positions)


@pytest.mark.core
@pytest.mark.parametrize("context", [512, 4096])
def test_rows_at_different_positions(context, device):
    checked_plan(decode, *decoding_inputs(context, [0, 300, context - 1]), device=device, atol=2e-3, rtol=0)


@pytest.mark.counts
@pytest.mark.parametrize("context", [512, 8192])
def test_decoding_reads_each_filled_key_once(context, monkeypatch):
    log = emulate(monkeypatch, "sm_90")
    checked_plan(decode, *decoding_inputs(context, [400]), device="cpu", atol=2e-3, rtol=0)
    filled = 2 * 401 * 64 * 2
    for cache in ("input x1", "input x2"):
        assert filled <= sum(counts.bytes_read[cache] for _, counts in log) <= 1.3 * filled


@pytest.mark.core
def test_keys_are_gathered_through_a_block_table_with_no_copy(device):
    def paged(q, k, v, table, position):
        k, v = (x[table].flatten(1, 2).transpose(1, 2) for x in (k, v))
        return decode(q, k, v, position)

    q, k, v = torch.randn(2, 8, 1, 64).half(), *(torch.randn(40, 16, 2, 64).half() for _ in "kv")
    inputs = q, k, v, torch.randperm(40).view(2, 20), torch.tensor([319, 150])
    plan = checked_plan(paged, *inputs, device=device, atol=2e-3, rtol=0)
    assert (len(plan.launches), plan.arena_bytes) == (1, 0)
    with pytest.raises(tx.Error, match="out of range"):
        ex = tx.compile(graph_of(paged, *inputs), device=device)
        ex(*inputs[:3], inputs[3] + 30, inputs[4])
        ex.synchronize()
