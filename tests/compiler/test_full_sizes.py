"""The benchmark's workloads at their full sizes, compiled without a GPU."""

import pytest

import tritonexec as tx
from bench.workloads import WORKLOADS
from tritonexec.backends.triton.compilation import parse_target
from tritonexec.plan import Role

pytestmark = pytest.mark.long
pytest.importorskip("transformers")

CASES = [*((name, "sm_90") for name in WORKLOADS), ("bert_1x128", "sm_80"), ("bert_32x128", "sm_80")]


@pytest.mark.parametrize(("name", "target"), CASES)
def test_a_workload_meets_its_launch_count_and_fits_the_gpu(name, target):
    workload = WORKLOADS[name]
    module, make_inputs = workload.build()
    plan = tx.build(module, make_inputs(), target=target).plan

    assert len(plan.launches) <= (workload.max_launches or 1)
    assert plan.arena_bytes <= 1.1 * plan.peak_live_bytes
    assert workload.is_model or plan.arena_bytes == 0
    weights = sum(each.nbytes for each in (*module.parameters(), *module.buffers()))
    assert sum(each.nbytes for each in plan.constants.values()) <= 1.01 * weights
    for launch in {launch.code: launch for launch in plan.launches}.values():
        assert launch.binary.spilled_bytes == 0, launch.name
        assert launch.binary.shared_bytes <= parse_target(target).shared_bytes
        assert "atom." not in launch.ptx
        assert ("griddepcontrol.wait" in launch.ptx) == (workload.is_model and target == "sm_90")
        if launch.name.startswith("matmul"):
            rows = dict(launch.code.constants)["M"]
            assert ("wgmma" if rows >= 64 and target == "sm_90" else "mma.sync") in launch.ptx
        states = [each for each in launch.writes if each.role is Role.STATE]
        if states:  # Beside its matrix and vectors, the GEMV that writes a cache moves little.
            matrix = max(each.capacity for each in launch.reads if each.capacity <= launch.bytes_moved)
            vectors = sum(
                each.capacity for each in (*launch.reads, *launch.writes) if each.role is Role.ARENA
            )
            assert launch.bytes_moved - matrix - vectors < states[0].capacity / 16
