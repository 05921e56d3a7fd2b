"""Random numbers. Each depends only on the seed, the run, the op and the element's position."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tritonexec.builder.arguments import to_sizes
from tritonexec.builder.core import GraphBuilder, Value, broadcast, op
from tritonexec.builder.operands import widened
from tritonexec.builder.promotion import Operand
from tritonexec.ir.primitives import Pointwise
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import at_most
from tritonexec.ir.symbolic.expr import Dim, Index
from tritonexec.ir.symbolic.indices import product
from tritonexec.ir.types import FLOATS, compute_dtype

_OP_BITS = 20  # Of the counter. The run has the 44 above them.
_LARGEST = (1 << 63) - 1
_REDRAWS = 12


def _bits(g: GraphBuilder, shape: Index) -> Value:
    """64 random bits for each element."""
    stream, number = g._next_draw()
    require(number < 1 << _OP_BITS, f"a graph can have at most {1 << _OP_BITS} random ops")
    position = g.arange(product(shape)).reshape(shape)
    return g.emit(Pointwise("philox"), *broadcast(stream[0], position, stream[1] << _OP_BITS | number))


def _open_uniform(bits: Value, dtype: torch.dtype) -> Value:
    """Above 0 and below 1, from the low bits. It is finest near 0, which decides a distribution's tail."""
    count = 52 if dtype == torch.float64 else 31
    whole = (bits & (1 << count) - 1).to(torch.int64 if dtype == torch.float64 else torch.int32)
    return ((whole.to(dtype) + 0.5) * 2.0**-count).clamp(max=1 - torch.finfo(dtype).eps / 2)


def _float_type(dtype: torch.dtype | None) -> torch.dtype:
    require(dtype is None or dtype in FLOATS, f"the dtype must be a float, got {dtype}")
    return dtype or torch.float32


@op
def rand(g: GraphBuilder, *size: Dim | Sequence[Dim], dtype: torch.dtype | None = None) -> Value:
    dtype = _float_type(dtype)
    count = 1 - int(math.log2(torch.finfo(dtype).eps))  # More bits could round up to 1.
    whole = _bits(g, to_sizes(*size)) & (1 << count) - 1
    return (whole.to(compute_dtype(dtype)) * 2.0**-count).to(dtype)


@op
def randn(g: GraphBuilder, *size: Dim | Sequence[Dim], dtype: torch.dtype | None = None) -> Value:
    """By the Box-Muller transform."""
    wide, bits = compute_dtype(_float_type(dtype)), _bits(g, to_sizes(*size))
    others = _bits(g, bits.shape) if wide == torch.float64 else bits >> 32
    radius, turn = (_open_uniform(bits, wide).log() * -2).sqrt(), _open_uniform(others, wide)
    return (radius * (turn * (2 * math.pi)).cos()).to(_float_type(dtype))


@op
def randint(
    g: GraphBuilder, low: Dim, high: Dim, size: Sequence[Dim], dtype: torch.dtype | None = None
) -> Value:
    require(not at_most(high, low), f"there is no integer from {low} up to {high}")
    bits, count = _bits(g, to_sizes(size)), high - low
    if isinstance(count, int) and count >= 1 << 63:
        require(count in (1 << 63, 1 << 64), "a range of 2**63 or more must be a power of two")
        offset = bits if count == 1 << 64 else bits & _LARGEST
    else:
        offset = bits & _LARGEST
        # A remainder would favour the lowest values of a huge range, so the excess is drawn again.
        for _ in range(_REDRAWS if isinstance(count, int) and count > 1 << 40 and count & count - 1 else 0):
            offset = offset.where(offset < _LARGEST // count * count, _bits(g, bits.shape) & _LARGEST)
        offset = offset % count
    return (offset + low).to(dtype or torch.int64)


@op
def rand_like(x: Value, dtype: torch.dtype | None = None) -> Value:
    return rand(x.builder, x.shape, dtype=dtype or x.dtype)


@op
def randn_like(x: Value, dtype: torch.dtype | None = None) -> Value:
    return randn(x.builder, x.shape, dtype=dtype or x.dtype)


@op
def randperm(g: GraphBuilder, n: Dim, dtype: torch.dtype | None = None) -> Value:
    return _bits(g, (n,)).argsort().to(dtype or torch.int64)


@op
def bernoulli(x: Value, p: Operand | None = None) -> Value:
    chance = x if p is None else p
    chance = widened(chance) if isinstance(chance, Value) else chance
    return (rand(x.builder, x.shape, dtype=torch.float32) < chance).to(x.dtype)


@op
def exponential(x: Value, lambd: float = 1.0) -> Value:
    """Never 0, so that a probability can be divided by it."""
    require(lambd > 0, f"the rate must be positive, got {lambd}")
    uniform = _open_uniform(_bits(x.builder, x.shape), compute_dtype(_float_type(x.dtype)))
    limits = torch.finfo(x.dtype)
    return ((-uniform).log1p() / -lambd).clamp(min=limits.tiny * limits.eps).to(x.dtype)


@op
def multinomial(x: Value, num_samples: Dim, replacement: bool = False) -> Value:
    """A race: each category finishes after an exponential time, at its own rate. Rates must be valid."""
    require(x.ndim in (1, 2) and x.dtype in FLOATS, f"expected probabilities with 1 or 2 axes, got {x}")
    rates = widened(x)
    if replacement or num_samples == 1:
        rates = rates.unsqueeze(-2).expand(*x.shape[:-1], num_samples, x.shape[-1])
    speeds = rates.log() - exponential(rates).log()
    return speeds.argmax(-1) if rates.ndim > x.ndim else speeds.topk(num_samples)[1]
