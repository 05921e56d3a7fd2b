"""Builds small kernels from the text of their bodies."""

import textwrap

import torch

from tritonexec.backends.interpreter import interpret
from tritonexec.plan import Code, Parameter

HEADER = """import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
"""
TYPES = {
    torch.bool: "i1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


def make_code(body, types, helpers="", divisible=(), **settings):
    source = f"{HEADER}{textwrap.dedent(helpers)}\n@triton.jit\ndef kernel({', '.join(types)}):\n"
    source += textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n"
    parameters = tuple(Parameter(name, type, name in divisible) for name, type in types.items())
    return Code("kernel", source, parameters, **settings)


def run(body, grid=(1,), helpers="", divisible=(), **arguments):
    """Interprets `body`. A scalar argument is a pair of its Triton type and its value."""
    types = {name: x[0] if isinstance(x, tuple) else f"*{TYPES[x.dtype]}" for name, x in arguments.items()}
    values = [x[1] if isinstance(x, tuple) else x.view(-1) for x in arguments.values()]
    interpret(make_code(body, types, helpers, divisible), grid, values)


def apply(expression, *operands, dtype=None, helpers=""):
    """`expression` of the vectors a, b and c, lane by lane."""
    size, names = len(operands[0]), "abc"[: len(operands)]
    out = torch.empty(size, dtype=dtype or operands[-1].dtype)
    lines = [f"i = tl.arange(0, {1 << (size - 1).bit_length()})"]
    lines += [f"{name} = tl.load({name}_in + i, i < {size})" for name in names]
    lines += [f"tl.store(out + i, {expression}, i < {size})"]
    run("\n".join(lines), helpers=helpers, out=out, **{f"{n}_in": x for n, x in zip(names, operands)})
    return out


def add_code(constant=1, **settings):
    body = f"""
    i = tl.program_id(0) * 512 + tl.arange(0, 512)
    tl.store(y + i, tl.load(x + i, i < n) + {constant}, i < n)
    """
    return make_code(body, {"x": "*fp32", "y": "*fp32", "n": "i32"}, divisible="xyn", **settings)
