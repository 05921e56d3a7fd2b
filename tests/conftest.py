import os
import tempfile

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("TRITONEXEC_CHECK_MEMORY", "1")
if "TRITONEXEC_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="tritonexec-tests-")
    os.environ["TRITONEXEC_CACHE_DIR"] = _cache.name

import pytest
import torch
from hypothesis import settings

from tests.emulation import emulate
from tritonexec.backends.triton import pipeline, sass

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--emulate", choices=("sm_80", "sm_90"), help="run graphs as compiled PTX in the emulator"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("device")


@pytest.fixture
def device(request, monkeypatch):
    """Where graphs run: in the emulator if asked, or else on the GPU if there is one, or else interpreted."""
    if target := request.config.getoption("emulate"):
        emulate(monkeypatch, target)
        return "cpu"
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True, scope="session")
def scanned_descriptors():
    """The product scans only the kernels in which the fault is known. The tests scan all that use `wgmma`."""

    def scan(ptx, cubin):
        return "wgmma" in ptx and bool(sass.unwritten_descriptors(cubin))

    def compile_request(request):
        outcome = compile_plainly(request)
        if request["name"] != "planted" and "descriptor" in (outcome if isinstance(outcome, str) else ""):
            refused.append(request)
        return outcome

    compile_plainly, refused = pipeline._compile, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "_has_unwritten_descriptor", scan)
        patch.setattr(pipeline, "_compile", compile_request)
        yield
    assert not refused


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
