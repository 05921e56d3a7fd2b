"""Hand-written elementwise kernels, as custom ops. Their operands have one shape and one dtype."""

import triton
import triton.language as tl

import tritonexec as tx

BLOCK = 1024


@triton.jit
def _lanes(count, BLOCK: tl.constexpr):
    """This program's offsets, and which of them exist."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return offsets, offsets < count


@triton.jit
def add_kernel(a, b, out, count, BLOCK: tl.constexpr):
    i, inside = _lanes(count, BLOCK)
    tl.store(out + i, tl.load(a + i, inside) + tl.load(b + i, inside), inside)


@triton.jit
def subtract_kernel(a, b, out, count, BLOCK: tl.constexpr):
    i, inside = _lanes(count, BLOCK)
    tl.store(out + i, tl.load(a + i, inside) - tl.load(b + i, inside), inside)


@triton.jit
def multiply_kernel(a, b, out, count, BLOCK: tl.constexpr):
    i, inside = _lanes(count, BLOCK)
    tl.store(out + i, tl.load(a + i, inside) * tl.load(b + i, inside), inside)


@triton.jit
def leaky_relu_kernel(x, out, count, BLOCK: tl.constexpr, slope=0.01):
    i, inside = _lanes(count, BLOCK)
    value = tl.load(x + i, inside)
    tl.store(out + i, tl.where(value > 0, value, value * slope), inside)


@triton.jit
def copy_kernel(x, out, count, BLOCK: tl.constexpr):
    i, inside = _lanes(count, BLOCK)
    tl.store(out + i, tl.load(x + i, inside), inside)


def _like_all(first, *others):
    if any(other != first for other in others):
        raise tx.GraphError(f"the operands must have one shape and dtype, but are {[first, *others]}")
    return first


def elementwise(kernel, name, outputs=_like_all):
    """The op of a kernel that takes its tensors, `count` and `BLOCK`."""
    return tx.custom_op(
        kernel,
        name=name,
        outputs=outputs,
        arguments=lambda first, *others: {"count": first.numel(), "BLOCK": BLOCK},
        grid=lambda args: (triton.cdiv(args["count"], args["BLOCK"]),),
    )


add = elementwise(add_kernel, "add")
subtract = elementwise(subtract_kernel, "subtract")
multiply = elementwise(multiply_kernel, "multiply")
leaky_relu = elementwise(leaky_relu_kernel, "leaky_relu")
