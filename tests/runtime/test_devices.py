"""Plans on several devices."""

import pytest
import torch

import tritonexec as tx
from tests.runtime.graphs import graph, same
from tritonexec.plan import Copy
from tritonexec.runtime.dry_run import dry_run_of


def there_and_back(g, x, y):
    with g.on("near"):
        first = x + 1
    with g.on("far"):
        second = first * y
    with g.on("near"):
        return second, second.flip(0) - first


def check(ex, put):
    x_port, y_port = ex.program.inputs
    for size in (4, 9, 4):
        x, y = torch.randn(2, size)
        expected = (x + 1) * y, ((x + 1) * y).flip(0) - (x + 1)
        assert all(map(same, ex(x, y), expected))
        ex.set_input_zero_copy(x=put(x, x_port.device), y=put(y, y_port.device))
        outputs = [put(torch.zeros(size), port.device) for port in ex.program.outputs]
        for position, output in enumerate(outputs):
            ex.set_output_zero_copy(position, output)
        ex.run()
        assert all(map(same, outputs, expected))
    assert sum(isinstance(step, Copy) for step in ex.plan.steps) == 2


def placed(near, far):
    return tx.compile(
        graph(there_and_back, x=["n"], y=["n"]), device=near, devices={"near": near, "far": far}
    )


@pytest.mark.core
def test_this_machines_device_and_a_second_host(device):
    ex = placed(device, "cpu:1")
    check(ex, lambda tensor, where: tensor.to(where, copy=True))
    assert len(ex.plan.arena_sizes) == 2


@pytest.mark.parametrize("devices", [("cuda:0", "cpu"), ("cpu", "cuda:1"), ("cuda:1", "cuda:0")])
def test_gpus_and_the_host(gpus, devices):
    ex = placed(*devices)
    check(ex, lambda tensor, where: tensor if where == "cpu" else gpus(tensor, where))
    assert (gpus.machine.waits == 0) == ("cpu" not in devices)
    with dry_run_of(ex) as dry_run:
        for step, seconds in dry_run.time_steps():
            assert (seconds == 0.001) == step.device.startswith("cuda")  # The simulated GPUs' clock.


def test_a_mixed_plan_cannot_be_captured(gpu):
    ex, x = placed("cuda:0", "cpu"), gpu(torch.ones(4))
    with gpu.capture(), pytest.raises(tx.UnsupportedError, match="capture"):
        ex(x, torch.ones(4))
