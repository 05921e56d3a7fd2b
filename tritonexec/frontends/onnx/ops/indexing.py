"""Reads and writes at positions given by a tensor. A negative position counts from the end."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonexec.builder import Value
from tritonexec.builder.indexing import wrapped
from tritonexec.frontends.onnx.lowering import along, axis_of, choice, lowers
from tritonexec.frontends.onnx.open_sizes import exact, fitted, is_within, require_within, same_shape
from tritonexec.ir.primitives import Full, Gather, Scatter
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.indexing import Axes
from tritonexec.ir.primitives.views import replaced
from tritonexec.ir.symbolic.expr import lower, upper

_REDUCTIONS = {"none": None, "add": "sum", "mean": "sum", "mul": "prod", "max": "max", "min": "min"}
_ON_BOOLEANS = {"sum": "max", "prod": "min"}


@lowers("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(axis, x.ndim)
    size, source = x.shape[axis], indices.node.op
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(source, Full) and indices.numel() == 1 and not isinstance(source.value, float):
        # Reading one constant position is a view.
        position = source.value + size if upper(source.value) < 0 else source.value
        known_sign = upper(source.value) < 0 or lower(source.value) >= 0
        if known_sign and is_within(0, position) and is_within(position + 1, size):
            return x.narrow(axis, position, 1).reshape(shape)
    return x.index([*[None] * axis, indices.to(torch.int64)])


def _elements(x: Value, indices: Value, axis: int) -> tuple[Axes, list[Value]]:
    axis = axis_of(axis, x.ndim)
    problem = f"{indices.node.type} cannot index {x.node.type}"
    require(indices.ndim == x.ndim, problem)
    for count, size in zip(replaced(indices.shape, axis, 0), x.shape):
        require_within(count, size, problem)
    return tuple(None if each == axis else each for each in range(x.ndim)), [wrapped(indices, x.shape[axis])]


def _tuples(x: Value, indices: Value, batch: int) -> tuple[Axes, list[Value]]:
    """The last axis of `indices` holds positions along the axes of `x` that follow `batch` shared ones."""
    require(indices.ndim > 0, "its indices must have an axis")
    depth, outer = exact(indices.shape[-1]), indices.shape[:-1]
    require(0 <= batch <= len(outer) and 0 < depth <= x.ndim - batch, f"{indices.node.type} cannot index {x}")
    same_shape(x.shape[:batch], outer[:batch])
    shape = outer + x.shape[batch + depth :]
    columns = [wrapped(indices.select(-1, i), x.shape[batch + i]) for i in range(depth)]
    axes = (*range(batch), *[None] * depth, *range(len(outer), len(shape)))
    return axes, [along(each, 0, len(shape)).expand(shape) for each in columns]


def _scatter(x: Value, updates: Value, axes: Axes, indices: Sequence[Value], reduction: str) -> Value:
    updates = fitted(updates, indices[0].shape)
    combine = _REDUCTIONS[choice("reduction", reduction, _REDUCTIONS)]
    if x.dtype == torch.bool and combine:
        combine = _ON_BOOLEANS.get(combine, combine)
    write = Scatter(axes, combine)
    if reduction != "mean":
        return x.builder.emit(write, x, updates, *indices)
    # The sum may overflow a type that holds the mean.
    wide = torch.float64 if x.dtype.is_floating_point else torch.int64
    total = x.builder.emit(write, x.to(wide), updates.to(wide), *indices)
    count = x.builder.emit(write, x.ones_like(wide), updates.ones_like(wide), *indices)
    return (total / count if wide.is_floating_point else total // count).to(x.dtype)


@lowers("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axes, positions = _elements(x, indices, axis)
    return x.builder.emit(Gather(axes), x, *positions)


@lowers("GatherND")
def gather_tuples(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    axes, positions = _tuples(x, indices, batch_dims)
    return x.builder.emit(Gather(axes), x, *positions)


@lowers("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scatter(x, updates, *_elements(x, indices, axis), reduction)


@lowers("ScatterND")
def scatter_tuples(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(x, updates, *_tuples(x, indices, 0), reduction)


@lowers("TensorScatter")
def write_cache(
    cache: Value, update: Value, starts: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    axis = axis_of(axis, cache.ndim)
    require(axis > 0, "its axis cannot be the batch")
    same_shape(replaced(cache.shape, axis, 0), replaced(update.shape, axis, 0))
    positions = along(cache.builder.arange(update.shape[axis]), axis, cache.ndim)
    if starts is not None:
        same_shape(starts.shape, cache.shape[:1])
        positions = positions + along(starts, 0, cache.ndim)
    if choice("mode", mode, ("linear", "circular")) == "circular":
        positions = positions % cache.shape[axis]
    return cache.scatter(axis, positions.expand(update.shape), update)


@lowers("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    require({batch_axis, time_axis} == {0, 1}, "its batch and time axes must be the first two")
    same_shape(lengths.shape, (x.shape[batch_axis],))
    time = along(x.builder.arange(x.shape[time_axis]), time_axis, x.ndim)
    lengths = along(lengths.to(torch.int64), batch_axis, x.ndim)
    return x.gather(time_axis, (lengths - 1 - time).where(time < lengths, time).expand(x.shape))
