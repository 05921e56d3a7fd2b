import http.server
import os
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


@pytest.fixture
def proxy():
    """A stand-in for the outside world, on loopback, and the requests that came to it."""
    requests = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def log_request(self, *status):
            requests.append(self.requestline)

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.mark.long
@pytest.mark.skipif(find_spec("ray") is None, reason="needs ray")
def test_batch_inference_on_a_private_ray(proxy):
    address, requests = proxy
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
    command = [sys.executable, ROOT / "graphs/ray_batch.py"]
    done = subprocess.run(
        command, env=environment | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=600
    )
    assert "150 rows agree with eager torch" in done.stdout, done.stderr
    assert requests == []
