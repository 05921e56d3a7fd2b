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

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture
def device():
    """Where graphs run: the GPU if there is one, and else the interpreter."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
