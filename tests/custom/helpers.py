"""Helpers in a module of their own, with names that the kernels' module uses for other things."""

import triton
import triton.language as tl

OFFSET = tl.constexpr(100)


@triton.jit
def shifted(x):
    return x + OFFSET
