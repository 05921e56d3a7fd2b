"""Fourier transforms, and the mel filter bank."""

from __future__ import annotations

import math

import torch

from tritonexec.builder import Value
from tritonexec.builder.fourier import fourier
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx.folding import literal
from tritonexec.frontends.onnx.lowering import OperatorCall, axis_of, lowers
from tritonexec.frontends.onnx.open_sizes import exact, require_within, same
from tritonexec.frontends.onnx.tensors import dtype_of
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import minimum

_MAX_BANDS, _MAX_FREQUENCIES = 1024, 16384


def _transform(x: Value, length: int, inverse: int, onesided: int) -> Value:
    """Along the axis before the last, which holds the real part and perhaps the imaginary."""
    g, parts, half = x.builder, exact(x.shape[-1]), length // 2 + 1
    require(parts in (1, 2) and length > 0, f"{x.node.type} has no transform of length {length}")
    wide = x.narrow(-2, 0, minimum(x.shape[-2], half if inverse else length)).double()
    if inverse:  # Each frequency but the first and the middle one also stands for its conjugate.
        wide = wide * (1 + (2 * g.arange(wide.shape[-2]).unsqueeze(1) % length != 0))
    outputs = half if onesided and not inverse else length
    real, imag = fourier(wide[..., 0], wide[..., 1] if parts == 2 else None, -1, length, outputs, not inverse)
    result = g.stack([real] if inverse else [real, imag], -1)
    return (result / length if inverse else result).to(x.dtype)


@lowers("DFT")
def dft(
    call: OperatorCall,
    x: Value,
    length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    if inverse and not onesided:
        raise UnsupportedError("the inverse transform is supported only with onesided=1, to a real signal")
    axis = axis_of((1 if call.opset < 20 else -2) if axis is None else axis, x.ndim)
    require(axis < x.ndim - 1, "the last axis holds real and imaginary parts, and cannot be transformed")
    if length is None:
        length = 2 * (exact(x.shape[axis]) - 1) if inverse else exact(x.shape[axis])
    return _transform(x.movedim(axis, -2), length, inverse, onesided).movedim(-2, axis)


@lowers("STFT")
def stft(
    x: Value, step: int, window: Value | None = None, length: int | None = None, *, onesided: int = 1
) -> Value:
    x = x.unsqueeze(2) if x.ndim == 2 else x
    if length is None:
        length = exact(x.shape[1] if window is None else window.numel())
    require_within(length, x.shape[1], "the signal is shorter than one frame")
    frames = x.unfold(1, length, step).transpose(2, 3)
    if window is not None:
        frames = frames * window.reshape(
            same(window.numel(), length, "the lengths of the window and a frame"), 1
        )
    return _transform(frames, length, 0, onesided)


@lowers("MelWeightMatrix")
def mel_weights(
    call: OperatorCall,
    bands: int,
    length: int,
    sample_rate: int,
    low: float,
    high: float,
    *,
    output_datatype: int = 1,
) -> Value:
    require(
        0 <= bands <= _MAX_BANDS and 0 <= length <= _MAX_FREQUENCIES, "it has too many bands or frequencies"
    )
    first, last = math.log1p(low / 700), math.log1p(high / 700)
    hertz = 700 * (first + torch.arange(bands + 2).double() * (last - first) / (bands + 2)).expm1()
    edges = ((length + 1) * hertz / sample_rate).floor()
    left, centre, right = edges[:-2], edges[1:-1], edges[2:]
    bins = torch.arange(length // 2 + 1).unsqueeze(1)
    slopes = torch.where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    weights = torch.where(bins == centre, 1, slopes.nan_to_num(0).clamp(min=0))
    return literal(call.g, weights.to(dtype_of(output_datatype)))
