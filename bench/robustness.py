"""Checks that only a GPU makes worthwhile: a long soak, and NVIDIA's compute-sanitizer."""

from __future__ import annotations

import os
import random
import resource
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import tritonexec as tx
from bench.answers import Answer
from bench.device import Device, is_rehearsal
from bench.worker import TURN, Study
from bench.workloads import WORKLOADS

REPLAYS = 10_000
ALLOWED_GROWTH = 8 << 20  # Bytes. A leak of one kilobyte a replay is more than this.
SANITIZED = ("add_layer_norm", "bert_32x128", "gpt2_1x128", "resnet50_32", "decode_1b")


def soak(workload: str, device: str, small: bool) -> Study:
    """Rebinds to new tensors before every replay. Equal inputs must give equal bits, in flat memory."""
    where, replays = Device(device), 6 if small else REPLAYS
    module, make_inputs = WORKLOADS[workload].build(device, small)
    sets = [make_inputs() for _ in range(2 if small else 8)]
    ex = tx.compile(module, sets[0], device=device)
    expected = [ex(*inputs) for inputs in sets]
    yield TURN

    choose, differing = random.Random(0), torch.zeros((), dtype=torch.int64, device=device)
    parked: list[object] = [None] * 16  # Tensors stay alive for a while, so that addresses keep changing.

    def replay(step: int) -> None:
        which = choose.randrange(len(sets))
        inputs, output = [x.clone() for x in sets[which]], torch.zeros_like(expected[which])
        parked[step % len(parked)] = inputs, output
        for position, x in enumerate(inputs):
            ex.set_input_zero_copy(position, x)
        ex.set_output_zero_copy(0, output)
        ex.run()
        differing.add_((output.view(torch.uint8) != expected[which].view(torch.uint8)).any())

    def memory() -> list[int]:
        ex.synchronize()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
        return [where.bytes_held(), where.bytes_taken_from_driver(), resident]

    for step in range(replays // 10):
        replay(step)
    before = memory()
    for step in range(replays):
        replay(step)
    growth = [after - start for after, start in zip(memory(), before)]
    yield {
        "workload": workload,
        "replays": replays,
        "differing": int(differing),
        **dict(zip(("tensor_growth_bytes", "driver_growth_bytes", "host_growth_bytes"), growth)),
        "correct": not differing and max(growth) <= ALLOWED_GROWTH,
    }


def sanitize(tool: str, device: str) -> Study:
    """Runs this module, and so the small models, under one of compute-sanitizer's tools."""
    if is_rehearsal():  # The tool needs a real GPU.
        yield {
            "tool": tool,
            "summary": "run without the tool",
            "correct": run_small_models(device, SANITIZED),
        }
        return
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        yield {"tool": tool, "skipped": "compute-sanitizer is neither on PATH nor in CUDA_HOME"}
        return
    # Libraries probe the driver with calls that are meant to fail, and those are no faults of a kernel.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command = [program, *options, sys.executable, "-m", __name__, device, *SANITIZED]
    # With torch's cache, a read past one tensor's end would land in memory that the tool takes for valid.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(done.stdout)
    summary = done.stdout.strip().rpartition("\n")[2].strip("= ")
    yield {"tool": tool, "summary": summary, "correct": done.returncode == 0}


def run_small_models(device: str, names: Sequence[str]) -> bool:
    """Whether all are right. Torch's side stays on the host, so that the tool sees only our kernels."""
    correct = True
    for name in names:
        module, make_inputs = WORKLOADS[name].build("cpu", small=True)
        inputs = make_inputs()
        ex = tx.compile(module, inputs, device=device)
        verdict = Answer(module, inputs).judge(ex(*inputs).cpu())
        ex.synchronize()
        print(name, verdict)
        correct &= verdict["correct"]
    return correct


if __name__ == "__main__":
    sys.exit(not run_small_models(sys.argv[1], sys.argv[2:]))
