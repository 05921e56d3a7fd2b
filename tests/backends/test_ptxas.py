"""Which `ptxas` assembles a kernel decides which drivers load it."""

import pytest
import triton

import tritonexec as tx
from tests.backends.kernels import add_code, make_code
from tritonexec.backends.cubins import cuda_major
from tritonexec.backends.targets import parse_target
from tritonexec.backends.triton.compilation import CompilationError, compile_all
from tritonexec.options import Target

pytestmark = pytest.mark.core

IS_OLDEST_TRITON = triton.__version__.startswith("3.6")


def cubin(target):
    return compile_all([add_code()], target)[add_code()].cubin


@pytest.mark.parametrize("name", ["sm_75", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_a_cuda_12_driver_loads_every_gpus_kernels_that_it_could_run(name):
    assert cuda_major(cubin(parse_target(name))) == 12


def test_a_gpu_that_only_cuda_13_knows():
    if IS_OLDEST_TRITON:
        with pytest.raises(
            tx.UnsupportedError, match=r"^Triton 3.6.0 .* sm_110; install Triton 3.7 or later$"
        ):
            cubin(parse_target("sm_110"))
    else:
        assert cuda_major(cubin(parse_target("sm_110"))) == 13


def test_a_future_gpu_is_refused_in_one_line(capfd):
    with pytest.raises(
        tx.UnsupportedError, match=r"^Triton \S+ has no ptxas for sm_990; install a newer .*$"
    ):
        cubin(Target(990, 100, 65536))
    assert capfd.readouterr() == ("", "")


def test_the_users_own_ptxas_is_kept(tmp_path, monkeypatch):
    (own := tmp_path / "ptxas").symlink_to(triton.knobs.nvidia.ptxas_blackwell.path)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(own))
    version = triton.knobs.nvidia.ptxas.version
    made = cubin(parse_target("sm_80"))
    assert cuda_major(made) == int(version[:2])
    assert not IS_OLDEST_TRITON or made[20] == 129  # The header's version is 12.9's, where 12.8 is the usual.


def test_a_users_ptxas_that_lacks_the_target_is_passed_over(tmp_path, monkeypatch):
    (own := tmp_path / "ptxas").write_text("#!/bin/sh\necho release 11.0, sm_75\n")
    own.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(own))
    assert cuda_major(cubin(parse_target("sm_89"))) == 12


def test_a_failure_of_ptxas_prints_no_ptx(capfd):
    body = """
    i = tl.arange(0, 4096)
    tl.store(x + i, tl.inline_asm_elementwise("nonsense.b32 $0, $1;", "=r,r", [i], tl.int32, True, 1))
    """
    with pytest.raises(CompilationError, match=r"ptxas .*nonsense") as caught:
        compile_all([make_code(body, {"x": "*i32"})], parse_target("sm_90"))
    assert len(str(caught.value)) < 500 and capfd.readouterr() == ("", "")
