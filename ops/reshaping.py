"""Hand-written kernels that move elements, as custom ops. The built-in ops do the same with no kernel."""

import math

import triton
import triton.language as tl

import tritonexec as tx
from ops.elementwise import copy_kernel, elementwise

TILE = 32


def _reshaped(x, shape):
    if -1 in shape:
        rest = math.prod(size for size in shape if size != -1)
        shape = [x.numel() // rest if size == -1 else size for size in shape]
    if math.prod(shape) != x.numel():
        raise tx.GraphError(f"{x} cannot be reshaped to {list(shape)}")
    return shape, x.dtype


reshape = elementwise(copy_kernel, "reshape", outputs=_reshaped)


@triton.jit
def transpose_kernel(x, out, rows, columns, TILE: tl.constexpr):
    """One square tile of one matrix, so that both the loads and the stores run along memory."""
    program = tl.program_id(0).to(tl.int64)
    across, down = tl.cdiv(columns, TILE), tl.cdiv(rows, TILE)
    row = program // across % down * TILE + tl.arange(0, TILE)[:, None]
    column = program % across * TILE + tl.arange(0, TILE)[None, :]
    matrix = program // (across * down) * rows * columns
    inside = (row < rows) & (column < columns)
    tl.store(out + matrix + column * rows + row, tl.load(x + matrix + row * columns + column, inside), inside)


def _tiles(args):
    *batch, rows, columns = args["x"].shape
    return (math.prod(batch) * triton.cdiv(rows, TILE) * triton.cdiv(columns, TILE),)


# Swaps the last two axes.
transpose = tx.custom_op(
    transpose_kernel,
    name="transpose",
    outputs=lambda x: ((*x.shape[:-2], x.size(-1), x.size(-2)), x.dtype),
    arguments=lambda x: {"rows": x.size(-2), "columns": x.size(-1), "TILE": TILE},
    grid=_tiles,
)


@triton.jit
def deinterleave_kernel(x, even, odd, pairs, BLOCK: tl.constexpr = 1024):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    i, both = start + tl.arange(0, BLOCK), 2 * start + tl.arange(0, 2 * BLOCK)
    first, second = tl.split(tl.load(x + both, both < 2 * pairs).reshape(BLOCK, 2))
    tl.store(even + i, first, i < pairs)
    tl.store(odd + i, second, i < pairs)


def _halves(x):
    if x.size(-1) % 2 != 0:
        raise tx.GraphError(f"the last axis of {x} must have an even size")
    return [((*x.shape[:-1], x.size(-1) // 2), x.dtype)] * 2


# Gives `x[..., 0::2]` and `x[..., 1::2]`.
deinterleave = tx.custom_op(
    deinterleave_kernel,
    name="deinterleave",
    outputs=_halves,
    arguments=lambda x: {"pairs": x.numel() // 2},
    grid=lambda args: (triton.cdiv(args["pairs"], args["BLOCK"]),),
)
