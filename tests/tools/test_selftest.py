import os
import subprocess

import pytest
import torch

from tests import simulated_gpu
from tritonexec.cli import main
from tritonexec.tools import selftest
from tritonexec.tools.selftest import checks

CHEAP = ["pointwise", "rebinding under queued replays", "side stream", "caller's capture", "dynamic size"]


@pytest.fixture
def command(gpu, monkeypatch, capsys):
    """Runs the command with its checks in this process, where a test can break the driver."""

    def run_here(names, device, switches):
        with monkeypatch.context() as patch:
            for name, value in {**switches, "TRITONEXEC_CHECK_MEMORY": "0"}.items():
                patch.setenv(name, value)
            outcomes = [*zip(names, checks.problems(names, device))]
        gpu.machine.finish()
        return outcomes

    monkeypatch.setattr(selftest, "run_worker", run_here)
    monkeypatch.setattr(selftest, "CHECKS", CHEAP)
    monkeypatch.setattr(checks, "QUEUED_RUNS", 3)
    return lambda: (main(["selftest", "--device", "cuda:0"]), capsys.readouterr().out)


def test_a_sound_gpu_passes(command):
    status, printed = command()
    assert (
        status == 0
        and f"torch {torch.__version__}" in printed
        and "sm_90, with a driver for CUDA 13.2" in printed
    )
    assert printed.splitlines()[2:] == [*(f"ok      {name}" for name in CHEAP), "All 5 checks passed."]


def test_a_driver_that_drops_patches(command, gpu, monkeypatch):
    monkeypatch.setattr(gpu.driver, "cuGraphExecKernelNodeSetParams", lambda *arguments: (0,))
    monkeypatch.setattr(gpu.machine, "require", lambda condition, message: None)
    monkeypatch.setattr(selftest, "CHECKS", CHEAP[:2])
    status, printed = command()
    gpu.machine.violations.clear()
    assert status == 1 and "ok      pointwise" in printed and "FAILED  rebinding" in printed
    assert "They pass with TRITONEXEC_CUDA_GRAPHS=0." in printed


@pytest.mark.parametrize(
    ("lost", "advice"),
    [(lambda node: node.dependent, "pass with TRITONEXEC_DEPENDENT_LAUNCH=0."), (bool, "No switch helps")],
)
def test_a_driver_that_loses_launches(lost, advice, command, gpu, monkeypatch):
    execute = gpu.driver.execute
    monkeypatch.setattr(gpu.driver, "execute", lambda node, stream: lost(node) or execute(node, stream))
    status, printed = command()
    assert status == 1 and advice in printed


@pytest.mark.long
@pytest.mark.parametrize("name", checks.CHECKS)
def test_each_check_passes_on_the_compiled_kernels(name, emulated_gpu):
    checks.CHECKS[name](emulated_gpu.device)


@pytest.mark.parametrize(
    ("ending", "problem"),
    [("os.abort()", "ended with status -6. the last words"), ("time.sleep(60)", "had not ended")],
)
def test_a_worker_that_crashes_or_hangs(ending, problem, monkeypatch):
    script, run = (
        f"import os, time; os.write(1, b'null\\n'); os.write(2, b'the last words'); {ending}",
        subprocess.run,
    )
    monkeypatch.setattr(
        subprocess, "run", lambda command, **options: run([command[0], "-c", script], **options)
    )
    monkeypatch.setattr(selftest, "WORKER_SECONDS", 2)
    first, second = selftest.run_worker(CHEAP, "cuda:0", {})
    assert first == (CHEAP[0], None) and second[0] == CHEAP[1] and problem in second[1]


@pytest.mark.long
def test_a_real_worker_reports_its_first_failure():
    ((name, problem),) = selftest.run_worker(CHEAP, "cuda:99", {"PYTHONPATH": os.getcwd()})
    assert name == CHEAP[0] and "Error" in problem


@pytest.mark.skipif(simulated_gpu.is_active(), reason="the checks run one by one above")
def test_on_this_machine(capsys):
    status, printed = main(["selftest"]), capsys.readouterr()
    if torch.cuda.is_available():
        assert status == 0, printed.out
    else:
        assert status == 1 and "there is no CUDA GPU" in printed.err
