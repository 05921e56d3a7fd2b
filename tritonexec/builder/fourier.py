"""The discrete Fourier transform, as products with small constant matrices.

A long transform splits into two shorter ones, as in Cooley and Tukey's algorithm. The sums are in float64,
since a matrix product in float32 would lose far more than an FFT does.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from tritonexec.builder.core import GraphBuilder, Value
from tritonexec.ir.symbolic.expr import Dim

MAX_DIRECT = 512  # The longest transform that is one product.

Pair = tuple[Value, Value]


def fourier(real: Value, imag: Value | None, axis: int, length: Dim, outputs: Dim, forward: bool) -> Pair:
    """The first `outputs` of the transform of `length`, with no scaling. Inputs past the axis's end are 0."""
    x, y = (None if part is None else part.movedim(axis, -1).double() for part in (real, imag))
    assert x is not None
    x, y = _transform(x, y, length, outputs, -1 if forward else 1)
    return x.to(real.dtype).movedim(-1, axis), y.to(real.dtype).movedim(-1, axis)


def _transform(x: Value, y: Value | None, length: Dim, outputs: Dim, sign: int) -> Pair:
    if not isinstance(length, int) or length <= MAX_DIRECT:
        cos, sin = _roots(x.builder, x.shape[-1], outputs, length, sign)
        return (x @ cos, x @ sin) if y is None else (x @ cos - y @ sin, x @ sin + y @ cos)
    rows = max(each for each in range(1, math.isqrt(length) + 1) if length % each == 0)
    x, y = (
        _by_convolution(x, y, length, sign) if rows == 1 else _in_two_steps(x, y, rows, length // rows, sign)
    )
    return x.narrow(-1, 0, outputs), y.narrow(-1, 0, outputs)


def _in_two_steps(x: Value, y: Value | None, rows: int, columns: int, sign: int) -> Pair:
    def by_columns(part: Value) -> Value:
        return part.pad([0, rows * columns - part.shape[-1]]).unflatten(-1, (rows, columns)).mT

    x, y = _transform(by_columns(x), None if y is None else by_columns(y), rows, rows, sign)
    x, y = _times(x, y, *_roots(x.builder, columns, rows, rows * columns, sign))
    x, y = _transform(x.mT, y.mT, columns, columns, sign)
    return x.mT.flatten(-2), y.mT.flatten(-2)


def _by_convolution(x: Value, y: Value | None, length: int, sign: int) -> Pair:
    """Bluestein's algorithm, for a prime length: a convolution with a chirp, at a length that does split."""
    g, wide = x.builder, 1 << (2 * length - 2).bit_length()
    angle = (torch.arange(length) ** 2 % (2 * length)).double() * (sign * math.pi / length)
    chirp = torch.polar(torch.ones_like(angle), angle)
    kernel = torch.cat([chirp, chirp.new_zeros(wide - 2 * length + 1), chirp[1:].flip(0)]).conj_physical()

    def parts(z: torch.Tensor) -> Pair:
        return g.constant(z.real.contiguous()), g.constant(z.imag.contiguous())

    x, y = (part.pad([0, length - part.shape[-1]]) for part in (x, x.zeros_like() if y is None else y))
    x, y = _transform(*_times(x, y, *parts(chirp)), wide, wide, -1)
    x, y = _transform(*_times(x, y, *parts(torch.fft.fft(kernel) / wide)), wide, length, 1)
    return _times(x, y, *parts(chirp))


def _times(x: Value, y: Value, cos: Value, sin: Value) -> Pair:
    return x * cos - y * sin, x * sin + y * cos


def _roots(g: GraphBuilder, rows: Dim, columns: Dim, length: Dim, sign: int) -> Pair:
    """The roots of unity to the power `row * column`. With dynamic sizes, each run computes them."""
    is_static = all(isinstance(each, int) for each in (rows, columns, length))
    source: Any = torch if is_static else g
    turns = source.arange(rows).unsqueeze(1) * source.arange(columns) % length
    angle = turns.double() / length * (sign * math.tau)
    cos, sin = (each.masked_fill(each.abs() < 1e-15, 0) for each in (angle.cos(), angle.sin()))
    return (g.constant(cos), g.constant(sin)) if is_static else (cos, sin)
