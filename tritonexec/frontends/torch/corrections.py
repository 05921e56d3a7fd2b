"""Torch functions whose fake kernels disagree with their real ones, and what is traced in their place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tritonexec.ir.types import compute_dtype
from tritonexec.utils.compat import FakeTensor


def _normal(mean: Any, std: Any = 1.0, *args: Any, **kwargs: Any) -> Tensor:
    """The result has the dtype of `mean`, where the fake kernel promotes that with the dtype of `std`."""
    if torch.is_tensor(mean) and torch.is_tensor(std) and "out" not in kwargs:
        return torch.normal(mean, std, **kwargs).to(mean.dtype)
    return torch.normal(mean, std, *args, **kwargs)


def _typed_as_input(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """These losses do not promote their input with their target, though autocast widens it."""

    def corrected(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_widened = torch.is_autocast_enabled(input.device.type)
        return loss(input, *args, **kwargs).to(compute_dtype(input.dtype) if is_widened else input.dtype)

    return corrected


def _with_integer_counts(unique: Callable[..., Any]) -> Callable[..., Any]:
    """Torch 2.11's fake kernel gives the positions and counts the dtype of the values."""

    def corrected(*args: Any, **kwargs: Any) -> Any:
        result = unique(*args, **kwargs)
        return result if torch.is_tensor(result) else (result[0], *(each.long() for each in result[1:]))

    return corrected


def _interpolate(input: Tensor, **options: Any) -> Tensor:
    """CUDA's autocast resizes in float32, but the fake kernel never calls the op that it would cast."""
    is_widened = input.is_cuda and torch.is_autocast_enabled("cuda") and options["mode"] != "area"
    return F.interpolate(input.to(compute_dtype(input.dtype)) if is_widened else input, **options)


def _addr(input: Tensor, vec1: Tensor, vec2: Tensor, **kwargs: Any) -> Tensor:
    """The real kernel expands `input` first, so its dtype counts even at rank 0."""
    return torch.addr(input.expand(vec1.shape[0], vec2.shape[0]), vec1, vec2, **kwargs)


def _embedding_bag(input: Tensor, weight: Tensor, offsets: Tensor | None = None, **options: Any) -> Tensor:
    """Torch counts the rows of a matrix as `ceil(rows * length / length)`, and guards on that quotient."""
    if input.ndim == 2 and offsets is None and not input.is_nested:
        offsets = torch.arange(input.shape[0], dtype=input.dtype, device=input.device) * input.shape[1]
        input, options["include_last_offset"] = input.flatten(), False
        if (weights := options.get("per_sample_weights")) is not None:
            options["per_sample_weights"] = weights.flatten()
    return F.embedding_bag(input, weight, offsets, **options)


def getitem(x: Tensor, index: Any) -> Tensor:
    """Where another index fixes the count of a mask's elements, the fake kernel fails to name that count."""
    items = list(index) if isinstance(index, tuple) else []
    tensors = {at: each for at, each in enumerate(items) if torch.is_tensor(each) and each.ndim}
    masks = [at for at, each in tensors.items() if each.dtype in (torch.bool, torch.uint8)]
    lengths = [each.shape[-1] for at, each in tensors.items() if at not in masks]
    if all(statically_known_true(each == 1) for each in lengths):
        if len(masks) < 2:
            return Tensor.__getitem__(x, index)
        items[masks[0] : masks[0] + 1] = items[masks[0]].nonzero(as_tuple=True)
    fake = next((each for each in (x, *items) if isinstance(each, FakeTensor)), None)
    shape_env = fake.fake_mode.shape_env if masks and fake is not None else None
    with shape_env.ignore_fresh_unbacked_symbols() if shape_env else contextlib.nullcontext():
        return Tensor.__getitem__(x, tuple(items))


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    torch.normal: _normal,
    F.huber_loss: _typed_as_input(F.huber_loss),
    F.soft_margin_loss: _typed_as_input(F.soft_margin_loss),
    **{each: _with_integer_counts(each) for each in (torch.unique, torch.unique_consecutive)},
    **{each: _with_integer_counts(each) for each in (Tensor.unique, Tensor.unique_consecutive)},
    F.interpolate: _interpolate,
    torch.addr: _addr,
    Tensor.addr: _addr,
    F.embedding_bag: _embedding_bag,
}
