"""A decoder with the 1B model's widths and two layers, held to counted limits at several batches."""

import pytest
import torch

import tritonexec as tx
from bench.llama import Llama, LlamaConfig
from tritonexec.backends.targets import parse_target
from tritonexec.ir.symbolic.expr import upper
from tritonexec.plan import Role
from tritonexec.tools.counting import count_plan

pytestmark = [pytest.mark.long, pytest.mark.counts]


@pytest.mark.parametrize(
    ("rows", "context", "per_layer"), [(1, 512, 5), (1, 8192, 6), (2, 512, 6), (16, 512, 6)]
)
def test_decoding_streams_each_weight_once(rows, context, per_layer):
    module = Llama(LlamaConfig(layers=2, vocabulary=8192, context=context, sequences=rows)).bfloat16()
    plan = tx.build(module, (torch.zeros(rows, 1).long(), torch.full((rows, 1), 400))).plan
    assert len(plan.launches) <= 2 * per_layer + 2
    distinct = {(each.code, each.grid): each for each in plan.launches}.values()
    for costs, launch in zip(count_plan(plan, parse_target("sm_90")), distinct, strict=True):
        assert costs.spilled_bytes == 0, costs
        if launch.name.startswith("matmul"):
            assert dict(launch.code.constants)["M"] >= rows and "cp.async.cg" in launch.ptx, costs
        elif "linear" in launch.name and any(x.role is Role.CONSTANT for x in launch.reads):
            assert rows == 1 or upper(launch.bytes_moved) < 1 << 20, costs
            assert rows > 1 or (costs.issue_share <= 0.52 and "evict_first" in launch.ptx), costs
