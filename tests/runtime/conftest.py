import pytest

from tests.runtime.fake_cuda import FakeCuda
from tritonexec.backends.cuda.gpu import open_gpu


class Real:
    """Calling it copies a tensor to `device`."""

    def __init__(self, device):
        self.device = device

    def __call__(self, tensor):
        return tensor.to(self.device, copy=True)


def _fake(monkeypatch, gpus, emulates=False):
    open_gpu.cache_clear()
    fake = FakeCuda(monkeypatch, gpus, emulates)
    yield fake
    for index in range(gpus):
        open_gpu(f"cuda:{index}")._process = None  # Whatever is dropped later must not reach the real driver.
    open_gpu.cache_clear()
    assert not fake.machine.violations


@pytest.fixture
def gpu(monkeypatch):
    """One fake GPU."""
    yield from _fake(monkeypatch, 1)


@pytest.fixture
def emulated_gpu(monkeypatch, unchecked):
    """One fake GPU that runs the compiled PTX, as a user's run would reach it."""
    yield from _fake(monkeypatch, 1, emulates=True)


@pytest.fixture
def gpus(monkeypatch):
    """Two fake GPUs."""
    yield from _fake(monkeypatch, 2)


@pytest.fixture(params=["real", "fake"])
def on(request, device):
    """This machine's device, and then a fake GPU."""
    return Real(device) if request.param == "real" else request.getfixturevalue("gpu")


@pytest.fixture
def unchecked(monkeypatch):
    """Runs as users do: a GPU run is one graph launch, with no poisoning before it."""
    monkeypatch.delenv("TRITONEXEC_CHECK_MEMORY", raising=False)
