"""Fixtures for the tests that look inside the simulated GPU. Elsewhere those tests are skipped."""

import contextlib
import os
import sys

import pytest
import torch

from tests import simulated_gpu


class Simulation:
    """Calling it puts a tensor on a GPU, as if that had been done long before: nothing waits or is queued."""

    device = "cuda:0"

    def __init__(self):
        from tests.simulated_gpu.installation import driver, machine

        self.machine, self.driver, self.counts = machine, driver, driver.counts

    def __call__(self, tensor, device=None, foreign=False):
        """A `foreign` tensor is another library's, whose allocator knows nothing of torch's streams."""
        with torch.inference_mode(False), torch.no_grad():
            target = torch.empty(tensor.shape, dtype=tensor.dtype, device=device or self.device)
            peek(target).copy_(peek(tensor))
        if foreign:
            self.machine.block_of(target).owner = None
        return target

    @contextlib.contextmanager
    def stream(self, stream=None):
        """Makes a side stream the current one."""
        with torch.cuda.stream(stream := stream or torch.cuda.Stream()):
            yield stream

    def external_stream(self):
        return torch.cuda.ExternalStream(self.machine.new_stream().handle)

    @contextlib.contextmanager
    def capture(self):
        """Gives the function that replays what the block queued."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph.replay


def peek(tensor):
    """The values on the host. On the simulated GPU this is no wait, which would hide a race that follows."""
    if tensor.is_cuda and simulated_gpu.is_active():
        from tests.simulated_gpu.aten import host_view

        return host_view(tensor)
    return tensor.cpu()


@pytest.fixture(autouse=True)
def no_violations():
    yield
    if installation := sys.modules.get("tests.simulated_gpu.installation"):
        installation.machine.finish()
        found, installation.machine.violations[:] = [*installation.machine.violations], []
        assert not found


@pytest.fixture
def simulation():
    from tritonexec.backends.cuda.gpu import open_gpu

    torch.cuda.init()
    open_gpu.cache_clear()
    simulation = Simulation()
    simulation.machine.start_counting()
    for record in (simulation.counts, simulation.driver.launched, simulation.driver.failures):
        record.clear()
    yield simulation
    simulation.machine.start_counting()
    simulation.machine.context = 0
    open_gpu.cache_clear()


@pytest.fixture
def gpu(simulation):
    """A machine with one GPU."""
    return simulation


@pytest.fixture
def gpus(simulation, monkeypatch):
    """A machine with two GPUs, of different architectures."""
    monkeypatch.setattr("sitecustomize.visible_gpus", 2)
    return simulation


@pytest.fixture
def emulated_gpu(gpu, unchecked, monkeypatch):
    """One GPU that runs the compiled PTX, as a user's run would reach it."""
    monkeypatch.setenv(simulated_gpu.KERNELS, "ptx")
    gpu.target = os.environ[simulated_gpu.TARGET]
    return gpu
