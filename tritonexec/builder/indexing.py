"""Reading and writing at positions given by a tensor.

A negative index counts from the end in the ops where it does in torch. Any other index outside its axis
is an error when the graph runs.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from tritonexec.builder.arguments import broadcast_shapes, to_axis
from tritonexec.builder.core import Value, op
from tritonexec.builder.measuring import check, measure
from tritonexec.builder.operands import number
from tritonexec.builder.selection import true_positions, true_positions_as, unravel
from tritonexec.errors import GraphError, UnsupportedError
from tritonexec.ir.graph import Constant
from tritonexec.ir.primitives import Gather, Scatter
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.indexing import Axes
from tritonexec.ir.primitives.reductions import identity
from tritonexec.ir.primitives.views import replaced
from tritonexec.ir.symbolic.expr import Dim, Index
from tritonexec.ir.types import INTEGERS

Indices = Sequence[Value | None]
Selection = tuple[Axes, list[Value]]  # What `Gather` and `Scatter` take.

_MASKS = (torch.bool, torch.uint8)
_COMBINATIONS = {"sum": "sum", "add": "sum", "mean": "sum", "prod": "prod", "multiply": "prod"}
_COMBINATIONS |= {"amax": "max", "amin": "min"}


def wrapped(index: Value, size: Dim) -> Value:
    """`index`, with negative entries counted from the end of an axis of `size`."""
    require(index.dtype in INTEGERS, f"{index.node.type} cannot be an index")
    index = index.to(torch.int64)
    return index.builder.where(index < 0, index + size, index)


def _with_an_axis(x: Value) -> Value:
    return x if x.ndim else x.reshape((1,))


def _read(x: Value, selection: Selection) -> Value:
    return x.builder.emit(Gather(selection[0]), x, *selection[1])


def _write(x: Value, selection: Selection, updates: Value, combine: str | None = None) -> Value:
    axes, indices = selection
    if x.dtype == torch.bool and combine:
        combine = "max" if combine in ("sum", "max") else "min"
    written = x.builder.emit(
        Scatter(axes, combine), _with_an_axis(x), updates.expand(indices[0].shape), *indices
    )
    return written.reshape(x.shape)


def _elements(x: Value, dim: int, index: Value) -> Selection:
    """One element of `x` for each element of `index`, as in `gather`."""
    axis, x, index = to_axis(dim, x.ndim), _with_an_axis(x), _with_an_axis(index)
    require(index.ndim == x.ndim, f"{index.node.type} and {x.node.type} differ in rank")
    return tuple(None if each == axis else each for each in range(x.ndim)), [index]


def _slices(x: Value, dim: int, index: Value) -> Selection:
    """One slice of `x` across `dim` for each element of `index`, as in `index_select`."""
    require(index.ndim <= 1, f"expected a vector of indices, got {index.node.type}")
    return _advanced(_with_an_axis(x), [*[None] * to_axis(dim, x.ndim), _with_an_axis(index)])


def _advanced(x: Value, indices: Indices) -> Selection:
    """NumPy's rule: the indices broadcast, and their axes stay in place if adjacent, or else go first."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(given and len(indices) <= x.ndim, f"{len(indices)} indices do not fit {x.node.type}")
    block = broadcast_shapes(*(index.shape for index in given.values()))
    free = [axis for axis in range(x.ndim) if axis not in given]
    start = min(given) if max(given) - min(given) + 1 == len(given) else 0
    shape = (*(x.shape[axis] for axis in free[:start]), *block, *(x.shape[axis] for axis in free[start:]))
    places = {axis: place if place < start else place + len(block) for place, axis in enumerate(free)}
    trailing = (1,) * (len(free) - start)
    operands = [index.reshape(index.shape + trailing).expand(shape) for index in given.values()]
    return tuple(places.get(axis) for axis in range(x.ndim)), operands


def _subscripts(x: Value, indices: Indices) -> Selection:
    """The selection `x[indices]`, where None stands for a whole axis."""
    plain: list[Value | None] = []
    length = _length_for_masks([each for each in indices if each is not None])
    for index in indices:
        require(len(plain) < x.ndim, f"there are too many indices for {x.node.type}")
        if index is not None and index.dtype in _MASKS:
            _require_mask(x, len(plain), index)
            plain += _true_positions(index, length)
        else:
            plain.append(None if index is None else wrapped(index, x.shape[len(plain)]))
    return _advanced(x, plain)


def _require_mask(x: Value, axis: int, mask: Value) -> None:
    fits = mask.shape == x.shape[axis : axis + mask.ndim]
    require(fits, f"the mask {mask.node.type} does not fit {x.node.type} at axis {axis}")


def _length_for_masks(indices: Sequence[Value]) -> Dim | None:
    """The length to which a mask's positions broadcast with the other indices, unless that is its own."""
    masks = [each for each in indices if each.dtype in _MASKS]
    others = [each.shape[-1] for each in indices if each.dtype not in _MASKS and each.ndim]
    if (length := next((each for each in others if each != 1), None)) is not None:
        return length
    if len(masks) < 2 or all(isinstance(each.node.op, Constant) for each in masks):
        return None
    counts = [each.count_nonzero() for each in masks]
    return measure(functools.reduce(lambda a, b: a.where(a != 1, b), counts))


def _true_positions(mask: Value, length: Dim | None) -> list[Value]:
    stored = mask.node.op
    require(mask.ndim, "a mask needs at least one axis")
    if not isinstance(stored, Constant) or not isinstance(length, int | None):
        return unravel(
            true_positions(mask) if length is None else true_positions_as(mask, length), mask.shape
        )
    mask.builder._baked[stored.name] = stored.tensor
    return [mask.builder.constant(each.contiguous()) for each in stored.tensor.nonzero(as_tuple=True)]


@op
def gather(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if 0 in index.shape:  # torch lets an empty index have any rank.
        return x.builder.full(index.shape, 0, x.dtype)
    return _read(_with_an_axis(x), _elements(x, dim, index)).reshape(index.shape)


@op
def index_select(x: Value, dim: int, index: Value) -> Value:
    result = _read(_with_an_axis(x), _slices(x, dim, index))
    return result if x.ndim else result.reshape(())


@op
def take(x: Value, index: Value) -> Value:
    return _read(x.flatten(), ((None,), [wrapped(index, x.numel())]))


@op
def take_along_dim(x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return take(x, indices.flatten())
    axis = to_axis(dim, x.ndim)
    require(indices.ndim == x.ndim, f"{indices.node.type} and {x.node.type} differ in rank")
    shape = broadcast_shapes(replaced(x.shape, axis, 1), indices.shape)
    source = x.expand(replaced(shape, axis, x.shape[axis]))
    return gather(source, axis, wrapped(indices, x.shape[axis]).expand(shape))


@op
def embedding(
    x: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    """The rows of `weight` at the indices `x`. The other arguments are for training."""
    if max_norm is not None:
        raise UnsupportedError("an embedding with max_norm rewrites its weight as it runs")
    require(weight.ndim == 2, f"the weight must be a matrix, got {weight.node.type}")
    return _read(weight, _advanced(weight, [x]))


@op
def index(x: Value, indices: Indices) -> Value:
    """`x[indices]`, where None stands for a whole axis."""
    return _read(x, _subscripts(x, indices))


@op
def one_hot(x: Value, num_classes: Dim = -1) -> Value:
    if num_classes == -1:
        num_classes = measure(x.amax() + 1, least=1)
    classes = x.builder.arange(num_classes)
    checked = _read(classes, ((None,), [x]))  # `x` itself, but with an error for a class out of range.
    return (checked.unsqueeze(-1) == classes).to(torch.int64)


@op
def index_put(x: Value, indices: Indices, values: Value | float, accumulate: bool = False) -> Value:
    values = values.to(x.dtype) if isinstance(values, Value) else number(x, values)
    given = [(axis, each) for axis, each in enumerate(indices) if each is not None]
    if len(given) == 1 and given[0][1].dtype in _MASKS:
        axis, mask = given[0]
        _require_mask(x, axis, mask)
        trailing = x.ndim - axis - mask.ndim
        aligned = _with_rank(values, axis + 1 + trailing)
        if aligned.shape[axis] == 1:  # All chosen places get the same values, so their count is not needed.
            values = aligned.reshape(aligned.shape[:axis] + (1,) * mask.ndim + aligned.shape[axis + 1 :])
            mask = mask.to(torch.bool).reshape(mask.shape + (1,) * trailing)
            return x.builder.where(mask, x + values if accumulate else values.expand(x.shape), x)
        if not isinstance(mask.node.op, Constant):
            mask = mask.to(torch.bool)
            chosen = _spread(aligned, axis, mask)
            return x.builder.where(
                mask.reshape(mask.shape + (1,) * trailing), x + chosen if accumulate else chosen, x
            )
    selection = _subscripts(x, indices)
    return _write(x, selection, _with_rank(values, selection[1][0].ndim), "sum" if accumulate else None)


def _spread(values: Value, axis: int, mask: Value) -> Value:
    """The slices of `values` in turn at the mask's true places. That needs no wait for their count."""
    count, flags = values.shape[axis], mask.flatten().to(torch.int64)
    check(
        (flags.sum() == count) | (mask.builder.full((), count, torch.int64) == 1),
        "the values do not match the mask",
    )
    padded = values.movedim(axis, -1).pad([0, 1]).movedim(-1, axis)  # There may be none.
    rank = (flags.cumsum(0) - 1).clamp(max=count - 1).clamp(min=0)
    return padded.index_select(axis, rank).unflatten(axis, mask.shape)


def _with_rank(values: Value, rank: int) -> Value:
    """`values` with leading axes of size 1 added or dropped."""
    shape: Index = (1,) * rank + values.shape
    extra = len(shape) - rank
    require(all(size == 1 for size in shape[:extra]), f"{values.node.type} has too many axes to be written")
    return values.reshape(shape[extra:])


def _source(selection: Selection, source: Value) -> Value:
    source, shape = _with_an_axis(source), selection[1][0].shape
    require(source.shape == shape, f"{source.node.type} does not fill the {list(shape)} places indexed")
    return source


@op
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    selection = _slices(x, dim, index)
    return _write(x, selection, _source(selection, source))


@op
def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: float = 1) -> Value:
    selection = _slices(x, dim, index)
    return _write(x, selection, _source(selection, source if alpha == 1 else source * alpha), "sum")


@op
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    selection = _slices(x, dim, index)
    return _combine(x, selection, _source(selection, source), reduce, include_self)


@op
def index_fill(x: Value, dim: int, index: Value, value: Value | float) -> Value:
    size = _with_an_axis(x).shape[to_axis(dim, x.ndim)]
    fill = value.to(x.dtype) if isinstance(value, Value) else number(x, value)
    return _write(x, _slices(x, dim, wrapped(index, size)), fill)


def _cropped(source: Value, selection: Selection) -> Value:
    """The part of `source` that a scatter reads: as much as there are indices."""
    source, shape = _with_an_axis(source), selection[1][0].shape
    require(source.ndim == len(shape), f"{source.node.type} and its indices differ in rank")
    for axis, size in enumerate(shape):
        source = source.narrow(axis, 0, size)
    return source


@op
def scatter(
    x: Value,
    dim: int,
    index: Value,
    src: Value | float | None = None,
    *,
    value: float | None = None,
    reduce: str | None = None,
) -> Value:
    """Of several values for one place, any one is kept, as in torch."""
    source = value if src is None else src
    if source is None:
        raise GraphError("scatter needs a source or a value")
    selection = _elements(x, dim, index)
    updates = _cropped(source, selection) if isinstance(source, Value) else number(x, source)
    return _combine(x, selection, updates, reduce, True) if reduce else _write(x, selection, updates)


@op
def scatter_add(x: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter_reduce(x, dim, index, src, "sum")


@op
def scatter_reduce(
    x: Value, dim: int, index: Value, src: Value, reduce: str, *, include_self: bool = True
) -> Value:
    selection = _elements(x, dim, index)
    return _combine(x, selection, _cropped(src, selection), reduce, include_self)


def _combine(x: Value, selection: Selection, updates: Value, reduce: str, include_self: bool) -> Value:
    require(reduce in _COMBINATIONS, f"there is no reduction {reduce!r}")
    kind = _COMBINATIONS[reduce]
    start = x if include_self else _write(x, selection, number(x, identity(kind, x.dtype)))
    total = _write(start, selection, updates, kind)
    if reduce != "mean":
        return total
    counts = x.builder.full(x.shape, int(include_self), dtype=torch.int32)
    counts = _write(counts, selection, number(counts, 1), "sum").clamp(min=1)
    return (total / counts if x.dtype.is_floating_point else total // counts).to(x.dtype)
