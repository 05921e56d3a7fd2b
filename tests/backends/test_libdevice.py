"""Each of the interpreter's stand-ins against the real libdevice function, compiled and emulated."""

import inspect
import math

import pytest
import torch
from triton.language.extra.cuda import libdevice

from tests.backends.kernels import TYPES, make_code
from tests.emulation import run_code
from tritonexec.backends.interpreter import interpret
from tritonexec.backends.interpreter.numerics import LIBDEVICE
from tritonexec.backends.targets import parse_target
from tritonexec.backends.triton.compilation import compile_all

SPECIAL = [0.0, 1e-40, 1e-20, 0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 9.5, 88.0, 90.0, 1e3, 1e10, 3e38, math.inf]
LANES = 2048


def operands(count, dtype):
    """Every pair of special values, and then random ones."""
    special = torch.tensor([*SPECIAL, *(-each for each in SPECIAL), math.nan], dtype=dtype)
    first, second = torch.cartesian_prod(special, special).T
    noise = torch.randn(3, LANES - len(first), dtype=dtype) * 2
    return [torch.cat(pair) for pair in zip((first, second, first.flip(0)), noise)][:count]


def cases():
    for name in LIBDEVICE:
        if function := getattr(libdevice, name, None):  # Each version of Triton has its own set.
            source = inspect.getsource(function)
            yield from (
                (name, dtype)
                for dtype in (torch.float32, torch.float64)
                if f'(core.dtype("{TYPES[dtype]}"),' in source.replace("\n", "").replace(" ", "")
            )


@pytest.mark.long
@pytest.mark.parametrize(("name", "dtype"), list(cases()), ids=str)
def test_a_stand_in_agrees_with_libdevice(name, dtype):
    count = sum(each.startswith("arg") for each in inspect.signature(getattr(libdevice, name)).parameters)
    inputs = dict(zip("abc", operands(count, dtype)))
    if name == "ldexp":
        inputs["b"] = inputs["b"].nan_to_num().clamp(-300, 300).int()
    loads = ", ".join(f"tl.load({each} + i)" for each in inputs)
    body = f"i = tl.program_id(0) * 128 + tl.arange(0, 128)\ntl.store(out + i, libdevice.{name}({loads}))"
    code = make_code(body, {key: f"*{TYPES[x.dtype]}" for key, x in {**inputs, "out": inputs["a"]}.items()})
    real, stand_in, grid = torch.empty(LANES, dtype=dtype), torch.empty(LANES, dtype=dtype), (LANES // 128,)
    run_code(code, compile_all([code], parse_target("sm_90"))[code], grid, [*inputs.values(), real])
    interpret(code, grid, [*inputs.values(), stand_in])

    limits, slack = torch.finfo(dtype), 64 if name.startswith("fast_") else 8
    # CUDA documents that lgamma loses its relative accuracy around its zeros between -10 and -2.
    near_zero = 4 * limits.eps * (1 if name == "lgamma" else limits.tiny)
    close = torch.isclose(stand_in, real, slack * limits.eps, near_zero, equal_nan=True)
    close &= (stand_in.signbit() == real.signbit()) | real.isnan()
    wrong = torch.stack([*inputs.values(), stand_in, real], 1)[~close].unique(dim=0)
    assert not len(wrong), f"operands, the stand-in's result, and libdevice's:\n{wrong[:12].tolist()}"
