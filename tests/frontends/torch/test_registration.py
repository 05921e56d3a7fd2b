"""`import tritonexec` names the backend to `torch.compile`, where no entry point is installed."""

import subprocess
import sys
from pathlib import Path

import pytest

import tritonexec as tx

UNINSTALLED = "import importlib.metadata as m; m.entry_points = lambda **_: m.EntryPoints()"
ORDERS = {
    "tritonexec first": "import sys, tritonexec; assert 'torch' not in sys.modules; import torch",
    "torch first": "import sys, torch, tritonexec; assert 'torch._dynamo' not in sys.modules",
    "dynamo first": "import torch; torch.compiler.list_backends(); import tritonexec",
}
FOUND = """
found = torch._dynamo.lookup_backend("tritonexec")
torch.compile(torch.relu, backend="tritonexec")
from tritonexec.dynamo import backend
assert found is backend
"""


@pytest.mark.long
@pytest.mark.parametrize("order", ORDERS)
def test_the_backend_is_found_by_name(order):
    script = "\n".join([UNINSTALLED, ORDERS[order], FOUND])
    subprocess.run([sys.executable, "-c", script], cwd=Path(tx.__file__).parents[1], check=True)
