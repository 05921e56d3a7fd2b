"""The emulator on hand-written kernels: right ones pass, and each planted fault is found."""

import dataclasses

import pytest
import torch

import emulator
from emulator import Fault, PointerArgument
from tests.backends.kernels import TYPES, make_code
from tests.emulation import bytes_of, run_binary, run_code
from tritonexec.backends.targets import parse_target
from tritonexec.backends.triton.compilation import compile_all

pytestmark = pytest.mark.core

REVERSE = "i = tl.program_id(0) * 512 + tl.arange(0, 512)\ntl.store(y + i, tl.load(x + 1023 - i))"
LANES = "i = tl.arange(0, 512)\n"


def compiled(body, target="sm_90", **tensors):
    code = make_code(body, {name: f"*{TYPES[x.dtype]}" for name, x in tensors.items()}, divisible=tensors)
    return code, compile_all([code], parse_target(target))[code]


def run(body, programs=1, target="sm_90", **tensors):
    return run_code(*compiled(body, target, **tensors), (programs,), tensors.values())


def run_dependent(body, x_is_constant=False, y_is_writable=True):
    x, y = torch.ones(512), torch.zeros(512)
    buffers = (
        PointerArgument("x", bytes_of(x), False, x_is_constant),
        PointerArgument("y", bytes_of(y), y_is_writable),
    )
    run_binary(compiled(LANES + body, x=x, y=y)[1], (1,), [*buffers, 0, 0], dependent=True)
    return y


@pytest.mark.parametrize(("target", "opcode"), [("sm_80", "mma"), ("sm_90", "wgmma")])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8], ids=str)
def test_tensor_cores(target, opcode, dtype):
    a, b = torch.randint(-4, 4, (2, 64, 64)).to(dtype)
    c = torch.zeros(64, 64, dtype=torch.float32 if dtype.is_floating_point else torch.int32)
    body = "at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)\n"
    counts = run(
        body + "tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)))", 1, target, a=a, b=b, c=c
    )
    assert torch.equal(c.double(), a.double() @ b.double()) and counts.instructions[opcode]
    assert counts.bytes_read == {"a": a.nbytes, "b": b.nbytes} and counts.bytes_written == {"c": c.nbytes}


def test_a_race_between_programs():
    x, y = torch.arange(1024.0), torch.zeros(1024)
    run(REVERSE, 2, x=x, y=y)
    assert torch.equal(y, x.flip(0))
    with pytest.raises(Fault, match="race"):
        run(REVERSE, 2, x=x, y=x)


def test_a_race_between_warps_which_a_barrier_mends():
    body = LANES + "v = tl.load(x + (i + 256) % 512)\n{}\ntl.store(x + i, v)"
    x = torch.arange(512.0)
    run(body.format("tl.debug_barrier()"), x=x)
    assert torch.equal(x, torch.arange(512.0).roll(256))
    with pytest.raises(Fault, match="race"):
        run(body.format(""), x=x)


def test_two_writers_race_unless_they_are_atomic():
    x = torch.zeros(4)
    run("tl.atomic_add(x, tl.program_id(0) + 1.0)", 3, x=x)
    assert x[0] == 6
    with pytest.raises(Fault, match="race"):
        run("tl.store(x, tl.program_id(0) + 1.0)", 3, x=x)


def test_a_stray_and_a_misaligned_access():
    x, y = torch.zeros(1024), torch.zeros(1028)
    with pytest.raises(Fault, match="outside y"):
        run(REVERSE, 2, x=x, y=y[:1020])
    with pytest.raises(Fault, match="outside x"):
        run(REVERSE, 2, x=x[:1023], y=y)
    with pytest.raises(Fault, match="misaligned"):
        run(REVERSE, 2, x=x, y=y[1:])


def test_only_a_constant_may_be_read_before_the_wait():
    early = "v = tl.load(x + i)\ngdc_wait()\ntl.store(y + i, v)"
    assert run_dependent(early, x_is_constant=True).all()
    with pytest.raises(Fault, match="x is read before the wait"):
        run_dependent(early)
    with pytest.raises(Fault, match="y is written before the wait"):
        run_dependent("tl.store(y + i, 1.0)\ngdc_wait()")
    with pytest.raises(Fault, match="without having waited"):
        run_dependent("pass")


def test_a_write_that_the_plan_does_not_declare():
    with pytest.raises(Fault, match="may only be read"):
        run_dependent("gdc_wait()\ntl.store(y + i, 1.0)", y_is_writable=False)


@pytest.mark.parametrize("spelling", ["frobnicate.f32", "add.frobnicate.f32"])
def test_an_unknown_instruction(spelling):
    x = torch.zeros(4)
    code, binary = compiled("tl.store(x, tl.load(x) + 1)", x=x)
    with pytest.raises(Fault, match="unknown instruction"):
        run_code(code, dataclasses.replace(binary, ptx=binary.ptx.replace("add.f32", spelling)), (1,), [x])


def test_parameters_of_the_wrong_size():
    _, binary = compiled("tl.store(x, 1.0)", x=torch.zeros(4))
    with pytest.raises(Fault, match="parameters take"):
        emulator.launch(binary.ptx, (1,), binary.num_warps, 0, [bytes(4), bytes(8), bytes(8)])
