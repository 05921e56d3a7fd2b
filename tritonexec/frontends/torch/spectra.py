"""The short-time Fourier transform and its inverse, in terms of torch's FFT."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritonexec.utils import compat


def _window(window: Tensor | None, length: int | None, n_fft: int, like: Tensor) -> Tensor:
    """In the middle of a frame."""
    if window is None:
        window = torch.ones(length or n_fft, dtype=like.dtype.to_real(), device=like.device)
    margin = n_fft - window.shape[0]
    return F.pad(window, (margin // 2, margin - margin // 2))


def _stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    if align_to_window:
        raise NotImplementedError("align_to_window is not supported")
    frames = x.unfold(-1, n_fft, hop_length or n_fft // 4) * _window(window, win_length, n_fft, x)
    is_half = not frames.is_complex() if onesided is None else onesided
    transform = torch.fft.rfft if is_half else torch.fft.fft
    spectra = transform(frames, norm="ortho" if normalized else "backward").transpose(-2, -1)
    is_complex = frames.is_complex() if return_complex is None else return_complex
    return spectra if is_complex else torch.view_as_real(spectra)


def _centred_stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    padded = F.pad(x.unsqueeze(0), (n_fft // 2,) * 2, pad_mode).squeeze(0) if center else x
    return _stft(padded, n_fft, hop_length, win_length, window, *args, **kwargs)


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Replaces torch's during a trace too, where that would read the window's values."""
    hop, norm = hop_length or n_fft // 4, "ortho" if normalized else "backward"
    inverse = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = inverse(input.transpose(-2, -1), n_fft, norm=norm)
    window = _window(window, win_length, n_fft, frames)

    def overlap_add(frames: Tensor) -> Tensor:
        """Each frame is cut into hops, and the k-th hops of all frames are added k places later."""
        count = -(-n_fft // hop)
        hops = F.pad(frames, (0, count * hop - n_fft)).unflatten(-1, (count, hop))
        shifted = [F.pad(hops.select(-2, k), (0, 0, k, count - 1 - k)) for k in range(count)]
        return functools.reduce(torch.add, shifted).flatten(-2)

    start, whole = n_fft // 2 if center else 0, n_fft + hop * (frames.shape[-2] - 1)
    size = whole - 2 * start if length is None else torch.sym_min(length, whole - start)
    signal = overlap_add(frames * window).narrow(-1, start, size)
    envelope = overlap_add((window * window).expand(frames.shape[-2], n_fft)).narrow(-1, start, size)
    compat.assert_async((envelope.abs() > 1e-11).all(), "the windows of istft cover every sample")
    return F.pad(signal / envelope, (0, 0 if length is None else length - size))


def _window_of(shape: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A window op, from its values at positions between 0 and 1."""

    def window(length: int, periodic: bool = True, *coefficients: float, **options: Any) -> Tensor:
        dtype, device = options.get("dtype") or torch.get_default_dtype(), options.get("device")
        if isinstance(length, int) and length <= 1:
            return torch.ones(length, dtype=dtype, device=device)
        steps = torch.arange(length, dtype=torch.promote_types(dtype, torch.float32), device=device)
        values = shape(steps / (length if periodic else length - 1), *coefficients)
        if not isinstance(length, int):  # A window of one sample is 1.
            values = values.where(torch.full_like(steps, length) > 1, 1)
        return values.to(dtype)

    return window


def _cosine_sum(at: Tensor, *weights: float) -> Tensor:
    terms = ((-1) ** k * weight * (2 * math.pi * k * at).cos() for k, weight in enumerate(weights) if k)
    return sum(terms, torch.full_like(at, weights[0]))


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "bartlett_window": _window_of(lambda at: 1 - (2 * at - 1).abs()),
    "blackman_window": _window_of(lambda at: _cosine_sum(at, 0.42, 0.5, 0.08)),
    "hamming_window": _window_of(lambda at, alpha=0.54, beta=0.46: _cosine_sum(at, alpha, beta)),
    "hann_window": _window_of(lambda at: _cosine_sum(at, 0.5, 0.5)),
    "stft.default": _stft,
    "stft.center": _centred_stft,
    "istft": istft,
}
