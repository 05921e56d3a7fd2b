"""Sums, extremes, statistics, running totals and orderings along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from tritonexec.builder.arguments import to_axes, to_axis
from tritonexec.builder.core import Value, op
from tritonexec.builder.operands import floating, number, widened
from tritonexec.ir.primitives import Reduce, Scan, TopK
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.reductions import identity
from tritonexec.ir.symbolic.algebra import below, ceil_div
from tritonexec.ir.symbolic.expr import Dim, upper
from tritonexec.ir.symbolic.indices import product

Dims = int | Sequence[int] | None

_SCAN_BLOCK = 16


def axes_of(x: Value, dim: Dims) -> tuple[int, ...]:
    """The axes that `dim` names, ascending. None or an empty list means every axis."""
    axes = to_axes(dim if isinstance(dim, int) else list(dim or range(x.ndim)), x.ndim)
    return tuple(sorted(axes)) if x.ndim else ()


def reduce(x: Value, kind: str, dim: Dims, keepdim: bool) -> Value:
    """A `Reduce` in the dtype that `x` has."""
    axes = axes_of(x, dim)
    if not axes:
        return x
    result = x.builder.emit(Reduce(kind, axes), x)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return result.reshape(kept) if keepdim else result


def _count(x: Value, dim: Dims) -> Value:
    return number(x, product([x.shape[axis] for axis in axes_of(x, dim)]))


def _accumulator(x: Value, dtype: torch.dtype | None) -> tuple[Value, torch.dtype]:
    """`x` as a sum or a product takes it, and the dtype of the result."""
    dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
    x = x.to(dtype)
    return x.to(torch.int64) if dtype == torch.bool else widened(x), dtype


@op
def sum(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    x, dtype = _accumulator(x, dtype)
    return reduce(x, "sum", dim, keepdim).to(dtype)


@op
def nansum(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    return sum(x.masked_fill(x.isnan(), 0), dim, keepdim, dtype=dtype)


@op
def prod(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    x, dtype = _accumulator(x, dtype)
    return reduce(x, "prod", dim, keepdim).to(dtype)


@op
def mean(x: Value, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
    x = x.to(dtype or x.dtype)
    wide = floating(x)
    return (reduce(wide, "sum", dim, keepdim) / _count(wide, dim)).to(x.dtype)


@op
def count_nonzero(x: Value, dim: Dims = None) -> Value:
    return sum(x.to(torch.bool), dim)


@op
def amax(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """Over no elements, where torch raises, this gives the least value of the dtype, as ONNX asks."""
    return reduce(x, "max", dim, keepdim)


@op
def amin(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return reduce(x, "min", dim, keepdim)


@op
def aminmax(x: Value, *, dim: int | None = None, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


def _arg_reduce(x: Value, kind: str, dim: int | None, keepdim: bool) -> Value:
    if dim is None or not x.ndim:
        flat = _arg_reduce(x.flatten(), kind, dim or 0, False)
        return flat.reshape((1,) * x.ndim) if keepdim else flat
    require(x.shape[to_axis(dim, x.ndim)] != 0, f"{kind} needs an axis that is not empty")
    return reduce(x, kind, dim, keepdim)


@op
def argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _arg_reduce(x, "argmax", dim, keepdim)


@op
def argmin(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _arg_reduce(x, "argmin", dim, keepdim)


@op
def max(x: Value, dim: int | Value | None = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    """The largest element; along `dim`, the values and their positions; with a tensor, `maximum`."""
    if isinstance(dim, Value):
        return x.maximum(dim)
    return amax(x) if dim is None else (amax(x, dim, keepdim), argmax(x, dim, keepdim))


@op
def min(x: Value, dim: int | Value | None = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    if isinstance(dim, Value):
        return x.minimum(dim)
    return amin(x) if dim is None else (amin(x, dim, keepdim), argmin(x, dim, keepdim))


def _logical(x: Value, kind: str, dim: Dims, keepdim: bool) -> Value:
    truth = x.to(torch.bool)
    if dim is None or isinstance(dim, int) or dim:  # Unlike a sum, these take an empty list literally.
        truth = reduce(truth, kind, dim, keepdim)
    return truth.to(torch.uint8) if x.dtype == torch.uint8 else truth


@op
def any(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _logical(x, "max", dim, keepdim)


@op
def all(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _logical(x, "min", dim, keepdim)


def _moments(
    x: Value, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None
) -> tuple[Value, Value]:
    """The unrounded variance and mean. Two passes keep the variance of values far from zero."""
    if isinstance(dim, bool):  # torch's older form, `var(x, unbiased)`.
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    x = floating(x)
    centre = mean(x, dim, keepdim=True)
    deviation = x - centre
    variance = sum(deviation * deviation, dim, keepdim) / (_count(x, dim) - correction).clamp(min=0)
    return variance, centre.reshape(variance.shape)


@op
def var_mean(
    x: Value,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Value, Value]:
    variance, centre = _moments(x, dim, unbiased, keepdim, correction)
    return variance.to(x.dtype), centre.to(x.dtype)


@op
def std_mean(
    x: Value,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Value, Value]:
    variance, centre = _moments(x, dim, unbiased, keepdim, correction)
    return variance.sqrt().to(x.dtype), centre.to(x.dtype)


@op
def var(
    x: Value,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Value:
    return var_mean(x, dim, unbiased, keepdim, correction=correction)[0]


@op
def std(
    x: Value,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Value:
    return std_mean(x, dim, unbiased, keepdim, correction=correction)[0]


@op
def logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    x = x if x.dtype.is_floating_point else x.to(torch.float32)
    wide = widened(x)
    peak = amax(wide, dim, keepdim=True)
    peak = peak.masked_fill(peak.isinf(), 0)
    logarithm = sum((wide - peak).exp(), dim, keepdim).log()
    return (logarithm + peak.reshape(logarithm.shape)).to(x.dtype)


@op
def vector_norm(
    x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Value:
    x = x.to(dtype or x.dtype)
    wide = floating(x)
    if math.isinf(ord):
        result = reduce(wide.abs(), "max" if ord > 0 else "min", dim, keepdim)
    elif ord == 0:
        result = sum(wide.to(torch.bool), dim, keepdim)
    elif ord == 1:
        result = sum(wide.abs(), dim, keepdim)
    elif ord == 2:
        result = sum(wide * wide, dim, keepdim).sqrt()
    else:
        result = sum(wide.abs() ** ord, dim, keepdim) ** (1 / ord)
    return result.to(x.dtype)


@op
def norm(
    x: Value,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Value:
    require(not isinstance(p, str) or p == "fro", f"only vector norms are supported, got p={p!r}")
    return vector_norm(x, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)


def _scan(x: Value, kind: str, dim: int, dtype: torch.dtype | None) -> Value:
    axis = to_axis(dim, x.ndim)
    x, dtype = _accumulator(x, dtype)
    if x.ndim:
        x = x.builder.emit(Scan(kind), x.movedim(axis, -1)).movedim(-1, axis)
    return x.to(dtype)


@op
def cumsum(x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    return _scan(x, "sum", dim, dtype)


@op
def cumprod(x: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    return _scan(x, "prod", dim, dtype)


def _running(
    x: Value, total: Callable[..., Value], combine: Callable[..., Value], neutral: float, levels: int = 4
) -> Value:
    """A scan along the last axis by any reduction `total`, whose form for two operands is `combine`.

    Within a block, each element reduces those up to it. It then takes in the blocks before its own, whose
    totals are scanned in the same way. So the work is linear, and a few reductions serve any length.
    """
    length = x.shape[-1]
    if upper(length) <= _SCAN_BLOCK or not levels:
        position = x.builder.arange(length)
        return total(x.unsqueeze(-2).masked_fill(position > position.unsqueeze(1), neutral), -1)
    count = ceil_div(length, _SCAN_BLOCK)
    blocks = x.pad((0, count * _SCAN_BLOCK - length), value=neutral).unflatten(-1, (count, _SCAN_BLOCK))
    within = _running(blocks, total, combine, neutral)
    previous_totals = within[..., -1].pad((1, 0), value=neutral).narrow(-1, 0, count)
    before = _running(previous_totals, total, combine, neutral, levels - 1)
    return combine(within, before.unsqueeze(-1)).flatten(-2).narrow(-1, 0, length)


def _running_extreme(x: Value, kind: str) -> Value:
    total, combine = (amax, x.builder.maximum) if kind == "max" else (amin, x.builder.minimum)
    return _running(x, total, combine, identity(kind, x.dtype))


def _cumulative_extreme(x: Value, kind: str, dim: int) -> tuple[Value, Value]:
    """As in torch, NaN beats any number, and of equal elements the last one wins."""
    axis = to_axis(dim, x.ndim)
    if not x.ndim:
        return x, x.zeros_like(torch.int64)
    rows = x.movedim(axis, -1)
    wins = (rows == _running_extreme(rows, kind)) | rows.isnan()
    positions = _running_extreme(x.builder.arange(rows.shape[-1]).where(wins, 0), "max").movedim(-1, axis)
    return x.gather(axis, positions), positions


def cummax(x: Value, dim: int) -> tuple[Value, Value]:
    return _cumulative_extreme(x, "max", dim)


def cummin(x: Value, dim: int) -> tuple[Value, Value]:
    return _cumulative_extreme(x, "min", dim)


def logcumsumexp(x: Value, dim: int) -> Value:
    axis = to_axis(dim, x.ndim)
    if not x.ndim:
        return x
    rows = floating(x).movedim(axis, -1)
    return _running(rows, logsumexp, x.builder.logaddexp, -math.inf).movedim(-1, axis).to(x.dtype)


@op
def topk(x: Value, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    """The result is always sorted, and equal values keep their order."""
    axis = to_axis(dim, x.ndim)
    if not x.ndim:
        return x, x.builder.full((), 0, dtype=torch.int64)
    require(not below(k, 0) and not below(x.shape[axis], k), f"cannot take {k} of {x.shape[axis]} elements")
    positions = x.builder.emit(TopK(k, bool(largest)), x.movedim(axis, -1)).movedim(-1, axis)
    return x.gather(axis, positions), positions


@op
def sort(x: Value, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Value, Value]:
    return topk(x, x.shape[to_axis(dim, x.ndim)] if x.ndim else 1, dim, largest=descending)


@op
def argsort(x: Value, dim: int = -1, descending: bool = False, stable: bool = False) -> Value:
    return sort(x, dim, descending)[1]
