"""Torch's quantised ops in plain arithmetic, which the passes then recognise like any written by hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]


def _int_mm(a: Tensor, b: Tensor) -> Tensor:
    return a.int() @ b.int()


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    dtype = out_dtype or a.dtype
    if scale_a.shape[-1:].numel() != 1 or scale_b.shape[:-1].numel() != 1:
        raise NotImplementedError("only one scale for each tensor, or for each row and column, is supported")
    if scale_result is not None and dtype.itemsize == 1:
        raise NotImplementedError("torch's CPU and GPU kernels disagree on `scale_result`")
    total = (a.float() @ b.float()) * scale_a * scale_b
    return (total if bias is None else total + bias).to(dtype)


def _fake_quantise(x: Tensor, scale: Any, zero: Any, least: int, most: int) -> Pair:
    """The rounded values, and which were in range. As torch does, it multiplies by a float32 reciprocal."""
    scale = scale.float() if torch.is_tensor(scale) else x.new_full((), scale, dtype=torch.float32)
    steps = x.to(torch.promote_types(x.dtype, torch.float32)) * scale.reciprocal()
    codes = (
        (steps + zero).round() if torch.is_tensor(zero) and zero.is_floating_point() else steps.round() + zero
    )
    inside = (codes >= least) & (codes <= most)
    return ((codes.fmax(codes.new_full((), least)).clamp(max=most) - zero) * scale).to(x.dtype), inside


def _fake_quantise_channels(x: Tensor, scale: Tensor, zero: Tensor, axis: int, least: int, most: int) -> Pair:
    shape = (-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return _fake_quantise(x, scale.view(shape), zero.view(shape), least, most)


def _fake_quantise_if(x: Tensor, scale: Tensor, zero: Tensor, is_on: Tensor, least: int, most: int) -> Pair:
    rounded, inside = _fake_quantise(x, scale.reshape(()), zero.reshape(()), least, most)
    return rounded.where(is_on.reshape(()) >= 1, x), inside


def _quantise(x: Tensor, scale: Any, zero: Any, least: Any, most: Any, dtype: torch.dtype) -> Tensor:
    scale, zero = (each.reshape(()) if torch.is_tensor(each) else each for each in (scale, zero))
    inverse = 1 / (scale.double() if torch.is_tensor(scale) else scale)
    return ((x.float() * inverse).round() + zero).clamp(least, most).to(dtype)


def _dequantise(x: Tensor, scale: Any, zero: Any, *_: Any, out_dtype: torch.dtype | None = None) -> Tensor:
    scale, zero = (each.reshape(()) if torch.is_tensor(each) else each for each in (scale, zero))
    return (x.to(out_dtype or torch.float32) - zero) * scale


def _quantise_groups(
    x: Tensor, scale: Tensor, zero: Tensor, least: int, most: int, dtype: torch.dtype, size: int = 128
) -> Tensor:
    groups = x.reshape(scale.numel(), -1)
    codes = (groups * (1 / scale.reshape(-1, 1)) + zero.reshape(-1, 1)).round()
    return codes.clamp(least, most).to(dtype).reshape(x.shape)


def _choose_affine(x: Tensor, least: int, most: int, eps: float, dtype: torch.dtype) -> Pair:
    low, high = x.amin().float().clamp(max=0), x.amax().float().clamp(min=0)
    scale = ((high - low) / (most - least)).clamp(min=eps)
    return scale.double().reshape(1), (least - (low / scale).round().long()).clamp(least, most).reshape(1)


def _choose_symmetric(x: Tensor, least: int, most: int, eps: float, dtype: torch.dtype) -> Pair:
    scale = (x.abs().amax().float() / ((most - least) / 2)).clamp(min=eps).double().reshape(1)
    return scale, torch.full_like(scale, 128 if dtype == torch.uint8 else 0, dtype=torch.int64)


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "_int_mm": _int_mm,
    "_scaled_mm": _scaled_mm,
    "_weight_int8pack_mm": lambda x, w, scale: x @ (w.float() * scale.float().unsqueeze(-1)).to(x.dtype).mT,
    "fake_quantize_per_tensor_affine_cachemask": _fake_quantise,
    "fake_quantize_per_channel_affine_cachemask": _fake_quantise_channels,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _fake_quantise_if,
    "quantized_decomposed::quantize_per_tensor": _quantise,
    "quantized_decomposed::quantize_per_channel_group": _quantise_groups,
    "quantized_decomposed::dequantize_per_tensor": _dequantise,
    "quantized_decomposed::choose_qparams": _choose_affine,
    "quantized_decomposed::choose_qparams_symmetric": _choose_symmetric,
    "quantized_decomposed::fake_quant_per_channel": lambda *args: _fake_quantise_channels(*args)[0],
    "torchao::int_matmul": _int_mm,
    "torchao::int_scaled_matmul": lambda a, b, scale: _int_mm(a, b).to(scale.dtype) * scale,
}


def has_plain_kernel(name: str) -> bool:
    """Whether the op's own kernel is pure Python over torch's ops, so that it can serve as its definition."""
    return name.startswith("quantized_decomposed::") or name.endswith("_affine_float8_non_decomposed")
