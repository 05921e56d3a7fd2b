"""Runs a command with the simulated GPUs in the place of real ones. It needs gcc, and torch for CUDA 13."""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.simulated_gpu import DRIVER, KERNELS, MEMORY, TARGET

HERE = Path(__file__).resolve().parent


def build_runtime(folder):
    """torch also opens the driver's library by name, so the runtime takes that name."""
    library, packages = Path(folder, "libcuda.so.1"), Path(sysconfig.get_path("purelib"))
    headers = [f"-I{packages / each}/include" for each in ("nvidia/cu13", "triton/backends/nvidia")]
    subprocess.run(["gcc", "-shared", "-fPIC", *headers, HERE / "runtime.c", "-o", library], check=True)
    return library


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulated_gpu", description=__doc__)
    parser.add_argument("--target", default="sm_90", help="the first GPU's architecture")
    parser.add_argument("--kernels", choices=("interpreted", "ptx"), default="interpreted")
    parser.add_argument("--driver", default="13.2", help="the newest CUDA that the driver supports")
    parser.add_argument("--gib", default="80", help="each GPU's memory")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    if not given.command:
        parser.error("give a command to run, such as: pytest -n 2")
    with tempfile.TemporaryDirectory() as folder:
        settings = {TARGET: given.target, KERNELS: given.kernels, DRIVER: given.driver, MEMORY: given.gib}
        first = {
            "LD_PRELOAD": build_runtime(folder),
            "LD_LIBRARY_PATH": folder,
            "PYTHONPATH": f"{HERE / 'startup'}:{HERE.parents[1]}",
            "PATH": Path(sys.executable).parent,
        }
        paths = {name: f"{path}:{os.environ.get(name, '')}".rstrip(":") for name, path in first.items()}
        return subprocess.run(given.command, env=os.environ | settings | paths).returncode


if __name__ == "__main__":
    sys.exit(main())
