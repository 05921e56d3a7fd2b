"""The fused activations, norms and products that onnxruntime's optimiser writes, spelled out again."""

from __future__ import annotations

from typing import Any

import torch

from tritonexec.builder import Value
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx.lowering import LOWERINGS, OperatorCall, axis_of, compatible, lower_all, lowers
from tritonexec.frontends.onnx.model import MICROSOFT
from tritonexec.frontends.onnx.open_sizes import require_within, same_shape
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import at_most, ceil_div
from tritonexec.ir.symbolic.expr import Dim, upper

_MAX_FOLDS = 8


def _sum(first: Value, *others: Value | None) -> Value:
    require(first is not None, "its first input is required")
    for each in others:
        first = first if each is None else first + compatible(first, each)[1]
    return first


lower_all(
    {
        f"{MICROSOFT}.Gelu": lambda x: x.gelu(),
        f"{MICROSOFT}.BiasGelu": lambda x, bias: _sum(x, bias).gelu(),
        f"{MICROSOFT}.FastGelu": lambda x, bias=None: _sum(x, bias).gelu(approximate="tanh"),
        f"{MICROSOFT}.QuickGelu": lambda x, *, alpha=1.702: x * (x * alpha).sigmoid(),
    }
)


@lowers(f"{MICROSOFT}.FusedMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, transposed: int, rows_first: int) -> Value:
        x = x.movedim(0, -2) if rows_first else x
        return x.mT if transposed and x.ndim > 1 else x

    product = LOWERINGS["MatMul"].function(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return product if alpha == 1 else product * alpha


@lowers(f"{MICROSOFT}.SimplifiedLayerNormalization")
def simplified_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    shape = x.shape[axis_of(axis, x.ndim) :]
    return x.to(scale.dtype).rms_norm(shape, scale.expand(shape), epsilon)


def _with_sum(call: OperatorCall, normalised: Value, total: Value) -> tuple[Any, ...]:
    if call.wants(1) or call.wants(2):
        raise UnsupportedError("its mean and deviation, which only training needs, are not computed")
    return normalised, None, None, total


@lowers(f"{MICROSOFT}.SkipLayerNormalization")
def skip_norm(
    call: OperatorCall,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Any, ...]:
    total = _sum(x, bias, skip)
    return _with_sum(call, total.layer_norm(total.shape[-1:], scale, shift, epsilon), total)


@lowers(f"{MICROSOFT}.SkipSimplifiedLayerNormalization")
def skip_simplified_norm(
    call: OperatorCall,
    x: Value,
    skip: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Any, ...]:
    total = _sum(x, bias, skip)
    return _with_sum(call, total.rms_norm(total.shape[-1:], scale, epsilon), total)


@lowers(f"{MICROSOFT}.EmbedLayerNormalization")
def embed_and_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    """The second result is each row's count of tokens."""
    batch, length = ids.shape
    if position_ids is None:
        require_within(length, positions.shape[0], "the sequence is longer than the table of positions")
    placed = positions.narrow(0, 0, length) if position_ids is None else position_ids.embedding(positions)
    kinds = None if segment_ids is None or segments is None else segment_ids.embedding(segments)
    total = _sum(ids.embedding(words), kinds, placed)
    if mask is not None:
        same_shape(mask.shape, ids.shape)
    counts = (
        ids.builder.zeros(batch) if mask is None else _count_beside_norm(mask == 1, total, positions.shape[0])
    )
    return total.layer_norm(total.shape[-1:], scale, shift, epsilon), counts.to(torch.int32), total


def _count_beside_norm(flags: Value, normalised: Value, longest: Dim) -> Value:
    """The sum of each row, spelled over the norm's own axes so that its kernel computes it too."""
    batch, length, width = normalised.shape
    if not isinstance(width, int) or not at_most(length, longest) or upper(longest) > _MAX_FOLDS * width:
        return flags.sum(1)
    room = ceil_div(longest, width) * width
    lanes = _sum(*flags.int().pad([0, room - length]).reshape(batch, room).split(width, 1))
    return lanes.unsqueeze(1).expand(batch, length, width).sum(2).pad([0, 1])[:, 0]
