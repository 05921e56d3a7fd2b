"""Mixtures of experts read only the chosen experts: gathered for a few rows, and grouped for many."""

import pytest
import torch

import tritonexec as tx
from bench.quantising import rounded
from tests.quantisation.support import assert_near, stored_bytes
from tritonexec.ir.symbolic.expr import upper

FORMS = {
    "rows": lambda w, x, ids: torch.bmm(x[:, None], w.mT[ids])[:, 0],
    "columns": lambda w, x, ids: torch.bmm(w[ids], x[..., None])[..., 0],
    "einsum": lambda w, x, ids: torch.einsum("rk,rnk->rn", x, w[ids]),
}


@pytest.mark.core
@pytest.mark.parametrize(
    ("form", "weights"), [*((each, None) for each in FORMS), ("columns", "int8"), ("rows", "int4")]
)
def test_any_routing_gives_each_row_its_expert(form, weights, device):
    w, rows = torch.randn(5, 24, 64), torch.export.Dim("rows")
    example = torch.randn(3, 64), torch.zeros(3, dtype=torch.int64)
    ex = tx.compile(
        lambda x, ids: FORMS[form](w, x, ids),
        example,
        dynamic_shapes=[{0: rows}] * 2,
        device=device,
        weights=weights,
    )
    for ids in [torch.tensor([4, 1]), torch.randint(5, (33,)), torch.full((64,), 3), torch.arange(150) % 5]:
        x = torch.randn(len(ids), 64)
        assert_near(
            ex(x.to(device), ids.to(device)), FORMS[form](rounded(w, weights) if weights else w, x, ids), 1e-5
        )
        assert any(each.name.startswith("matmul") for each in ex.plan.launches) == (len(ids) > 2)
        assert stored_bytes(ex.plan) <= w.nbytes / (3 if weights else 1) and ex.plan.arena_bytes < 2**18
    with pytest.raises(tx.Error, match="out of range"):
        ex(x.to(device), (ids + 1).to(device))
        ex.synchronize()


@pytest.mark.counts
@pytest.mark.long
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize(("tokens", "matrices"), [(1, 2), (512, 16 + 1024 // 64)])
def test_the_bytes_that_a_block_reads(implementation, tokens, matrices):
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 16}
    block = mixtral.MixtralSparseMoeBlock(
        mixtral.MixtralConfig(**sizes, experts_implementation=implementation)
    )
    for weight in block.parameters():
        torch.nn.init.normal_(weight)
    plan = tx.build(block.bfloat16().eval(), (torch.zeros(1, tokens, 512, dtype=torch.bfloat16),)).plan
    readers = [each for each in plan.launches if any(x.capacity >= 16 * 2**20 for x in each.reads)]
    assert len(readers) == 2 and plan.arena_bytes < 16 * 2**20
    assert tokens == 1 or all("wgmma" in each.ptx for each in readers)
    assert sum(upper(each.bytes_moved) for each in readers) <= 1.2 * matrices * 3 * 2**20
