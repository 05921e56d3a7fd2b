"""Quantised layers and decoders, compiled without a GPU, and held to counted limits."""

import dataclasses

import pytest
import torch

import tritonexec as tx
from bench.llama import Llama, LlamaConfig
from tests.quantisation.support import stored_bytes
from tritonexec.backends.targets import parse_target
from tritonexec.tools.counting import count_plan

pytestmark = [pytest.mark.long, pytest.mark.counts]


@pytest.mark.parametrize("rows", [1, 4, 16, 512])
@pytest.mark.parametrize(
    ("kind", "code_bytes", "issue_share"), [("int8", 1, 0.8), ("int4", 0.5, 1), ("float8", 1, 0.8)]
)
def test_a_layer_streams_its_packed_weight(kind, code_bytes, issue_share, rows):
    layer, x = torch.nn.Linear(4096, 4096).bfloat16(), torch.zeros(rows, 4096, dtype=torch.bfloat16)
    plan = tx.build(layer, (x,), weights=kind).plan
    (launch,) = plan.launches
    as_a_stream = dataclasses.replace(plan, steps=(dataclasses.replace(launch, tensor_flops=0),))
    (costs,) = count_plan(as_a_stream, parse_target("sm_90"))
    assert costs.spilled_bytes == 0
    assert costs.access_bits[128] * 128 >= 0.85 * sum(bits * n for bits, n in costs.access_bits.items())
    assert costs.bytes_moved <= 1.07 * 4096**2 * code_bytes + 2 * x.nbytes
    assert rows > 16 or costs.issue_share <= issue_share


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize(("kind", "code_bytes"), [("int8", 1), ("int4", 0.5)])
def test_a_decoder_takes_no_more_launches(kind, code_bytes, rows):
    module = Llama(LlamaConfig(layers=2, vocabulary=8192, sequences=rows)).bfloat16()
    inputs = (
        torch.zeros(rows, 1, dtype=torch.int64),
        torch.zeros((rows, 1) if rows > 1 else (1,), dtype=torch.int64),
    )
    plain, plan = (tx.build(module, inputs, weights=each).plan for each in (None, kind))
    assert len(plan.launches) <= len(plain.launches)
    table = module.tokens.weight.nbytes  # No product reads it.
    assert stored_bytes(plan) - table <= 1.07 * code_bytes / 2 * (stored_bytes(plain) - table)
    assert not any(each.binary.spilled_bytes for each in plan.launches)
