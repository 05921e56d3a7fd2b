import pytest

import tritonexec as tx
from bench.workloads import WORKLOADS
from tests.models.accuracy import assert_accurate

CASES = [
    pytest.param(name, marks=[pytest.mark.long] if each.is_model and not each.has_state else [])
    for name, each in WORKLOADS.items()
]


@pytest.mark.parametrize("name", CASES)
def test_a_small_workload_matches_eager(device, name):
    module, make_inputs = WORKLOADS[name].build(small=True)
    ex, inputs = (
        tx.compile(module, make_inputs(), device=device, weights=WORKLOADS[name].weights),
        make_inputs(),
    )
    assert_accurate(ex(*inputs), module, *inputs)
