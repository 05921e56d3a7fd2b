"""Derived dynamic sizes under a GPU's tiles, against eager torch. `FUZZ_SEEDS` chooses the long seeds."""

import random

import pytest
import torch

import tritonexec as tx
from tests.fuzz.size_graphs import SizeGraph
from tests.fuzz.test_differential import seeds

CALLS = 3
TARGETS = ("sm_90", "sm_80", "sm_90", "sm_89", "sm_120", "sm_75")
# Relative to the greatest value of a result.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def check(seed, device, monkeypatch):
    """Eager takes every one of these calls, so a refusal fails the test too."""
    monkeypatch.setenv("TRITONEXEC_TILES", TARGETS[seed % len(TARGETS)])
    case, draw = SizeGraph(seed), random.Random(-seed)
    print(case.story)
    executor = tx.compile(case.function, case.example, dynamic_shapes=case.dynamic_shapes, device=device)
    for _ in range(CALLS):
        inputs = case.call(draw)
        print("at", [tuple(x.shape) for x in inputs])
        expected = case.function(*(x.double() for x in inputs))
        actual = executor(*(x.to(device) for x in inputs)).cpu()
        atol = TOLERANCES[case.dtype] * float(expected.abs().max()) if actual.is_floating_point() else 0
        torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=atol)


@pytest.mark.core
@pytest.mark.parametrize("seed", range(10))
def test_a_graph_of_derived_sizes_matches_eager(seed, device, monkeypatch):
    check(seed, device, monkeypatch)


@pytest.mark.long
@pytest.mark.parametrize("seed", seeds("10:60"))
def test_many_graphs_of_derived_sizes_match_eager(seed, device, monkeypatch):
    check(seed, device, monkeypatch)
