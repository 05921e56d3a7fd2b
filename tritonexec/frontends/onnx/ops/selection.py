"""Ops whose results have a size that depends on values."""

from __future__ import annotations

import torch

from tritonexec.builder import Value
from tritonexec.builder.selection import distinct, true_positions, unravel
from tritonexec.frontends.onnx.folding import NeedsValues, vector
from tritonexec.frontends.onnx.lowering import OperatorCall, axis_of, lowers
from tritonexec.frontends.onnx.open_sizes import NeedsSizes, exact, same, same_shape
from tritonexec.ir.primitives import Full
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.indices import product


def _known_mask(call: OperatorCall, x: Value) -> torch.Tensor | None:
    try:
        return torch.tensor(call.elements(x != 0), dtype=torch.bool).reshape([exact(n) for n in x.shape])
    except (NeedsValues, NeedsSizes):
        return None


@lowers("Compress")
def compress(call: OperatorCall, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    require(condition.ndim == 1, f"its condition must be a vector, got {condition.node.type}")
    mask = _known_mask(call, condition)
    kept = true_positions(condition) if mask is None else vector(call.g, mask.nonzero().flatten().tolist())
    return x.flatten().index_select(0, kept) if axis is None else x.index_select(axis, kept)


@lowers("NonZero")
def nonzero(call: OperatorCall, x: Value) -> Value:
    """Old exporters write `arange(n)` as the NonZero of n ones."""
    source = x.node.op
    if isinstance(source, Full) and isinstance(source.value, int | float) and source.value and x.ndim == 1:
        return call.g.arange(x.shape[0]).unsqueeze(0)
    mask = _known_mask(call, x)
    return x.nonzero().T if mask is None else call.g.constant(mask.nonzero().T.contiguous())


@lowers("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    axis = None if axis is None else axis_of(axis, x.ndim)
    if axis is not None:
        exact(product(x.shape[:axis] + x.shape[axis + 1 :]))  # Each element of a slice takes a sort.
    values, firsts, inverse, counts = distinct(x, axis, sort=True)
    if sorted or firsts.numel() == 0:
        return values, firsts, inverse.flatten(), counts
    order = firsts.argsort()
    places = order.scatter(0, order, x.builder.arange(order.shape[0]))
    return (
        values.index_select(axis or 0, order),
        firsts.index_select(0, order),
        places.index_select(0, inverse.flatten()),
        counts.index_select(0, order),
    )


@lowers("NonMaxSuppression")
def suppress(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    floor: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    from tritonexec.custom.suppression import survivors

    g, (batch, classes, count) = boxes.builder, scores.shape
    same_shape(boxes.shape, (batch, count, 4))
    for each in (limit, overlap, floor):
        same(1 if each is None else each.numel(), 1, "to be one number, sizes")
    a, b = boxes.chunk(2, -1)
    corners = g.cat([a - b / 2, a + b / 2] if center_point_box else [a.minimum(b), a.maximum(b)], -1)
    lists, positions = survivors(
        corners.unsqueeze(1).expand(batch, classes, count, 4).flatten(0, 1),
        scores.flatten(0, 1),
        g.zeros(()) if overlap is None else overlap,
        g.zeros(()) if limit is None else limit,
        None if floor is None else floor.reshape(()),
    )
    return g.stack([*unravel(lists, (batch, classes)), positions], 1)
