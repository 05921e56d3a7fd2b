"""Lengths that are sums and remainders, in the forms of the templates that only a GPU's tiles choose."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import tritonexec as tx

LENGTHS = {
    "after 77 tokens": lambda x: torch.cat([x.new_ones(77, x.shape[1]), x]),
    "padded to 8": lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 8)),
}


def compiled(function, example, device):
    return tx.compile(function, (example,), dynamic_shapes=({0: Dim.DYNAMIC},), device=device)


@pytest.fixture(autouse=True)
def gpu_tiles(monkeypatch):
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")


@pytest.mark.core
@pytest.mark.parametrize("name", LENGTHS)
def test_attention_masks_the_last_block_of_keys(name, device):
    def function(x):
        keys = LENGTHS[name](x)[None, None]
        return F.scaled_dot_product_attention(keys, keys, keys + 1)

    ex = compiled(function, torch.randn(10, 16), device)
    for length in (300, 307):  # After 77 tokens, 307 fills its last block.
        x = torch.randn(length, 16)
        torch.testing.assert_close(ex(x.to(device)).cpu(), function(x), atol=2e-5, rtol=0)


@pytest.mark.long
def test_a_tensor_descriptor_takes_a_sum_for_its_rows(device):
    weight = torch.randint(-2, 3, (520, 1544)).half()

    def function(x):
        return x[77:] @ weight

    ex = compiled(function, torch.zeros(100, 520).half(), device)
    x = torch.randint(-2, 3, (77 + 1025, 520)).half()  # One row is left for the last tile.
    assert torch.equal(ex(x.to(device)).cpu(), (x[77:].float() @ weight.float()).half())
    assert device != "cpu" or "descriptor" in ex.plan.launches[0].source
