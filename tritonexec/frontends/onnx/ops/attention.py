"""Attention. Its rarer forms expand the op's function body, from which a pass recovers what it can."""

from __future__ import annotations

import math

import torch
from onnx import TensorProto

from tritonexec.builder import Value
from tritonexec.frontends.onnx.lowering import USE_BODY, OperatorCall, along, compatible, lowers
from tritonexec.frontends.onnx.open_sizes import broadcast_shape, divided, exact, same, same_shape
from tritonexec.frontends.onnx.ops.reshaping import concat
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import below
from tritonexec.ir.symbolic.expr import Dim


@lowers("Attention")
def attention(
    call: OperatorCall,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
) -> object:
    require((k.shape[1] if k.ndim == 4 else 1) != 0, "it has no key heads")
    if softcap or call.wants(3) or softmax_precision == TensorProto.DOUBLE or q.dtype != v.dtype:
        return USE_BODY
    require(q.ndim == k.ndim == v.ndim in (3, 4), "q, k and v must all have 3 axes, or all 4")
    require((past_key is None) == (past_value is None), "it needs both past keys and past values, or neither")
    packed = q.ndim == 3
    if packed:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    offset: Value | Dim = 0  # The position of the first query among the keys.
    if past_key is not None and past_value is not None:
        offset, k, v = past_key.shape[2], concat(past_key, k, axis=2), concat(past_value, v, axis=2)
    elif key_counts is not None:
        offset = along(key_counts, 0, 4) - q.shape[2]
    same_shape(k.shape[:3], v.shape[:3])
    same_shape((q.shape[0], q.shape[3]), (k.shape[0], k.shape[3]))
    divided(q.shape[1], k.shape[1], f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads")

    is_top_left = bool(is_causal) and not isinstance(offset, Value) and offset == 0
    keys = call.g.arange(k.shape[2])
    distance = keys - (call.g.arange(q.shape[2]).unsqueeze(1) + offset)
    conditions = [distance <= 0] if is_causal and not is_top_left else []
    conditions += [distance >= -left_window_size] if left_window_size >= 0 else []
    conditions += [distance <= right_window_size] if right_window_size >= 0 else []
    conditions += [] if key_counts is None else [keys < along(key_counts, 0, 4)]
    mask = None if mask is None else _padded(mask, k.shape[2], q.dtype)
    for condition in conditions:
        mask = condition if mask is None else _restricted(*compatible(mask, condition))
    if mask is not None:
        scores = (*q.shape[:3], k.shape[2])
        same_shape(broadcast_shape(mask.shape, scores), scores)
    scale = 1 / math.sqrt(exact(q.shape[3]) or 1) if scale is None else scale
    result = q.scaled_dot_product_attention(k, v, mask, is_causal=is_top_left, scale=scale, enable_gqa=True)
    return join_heads(result) if packed else result, k, v


def join_heads(x: Value) -> Value:
    return x.transpose(1, 2).flatten(2)


def split_heads(x: Value, count: int) -> Value:
    size = divided(x.shape[2], count, f"{x.shape[2]} features do not make {count} heads")
    return x.reshape(*x.shape[:2], count, size).transpose(1, 2)


def _padded(mask: Value, keys: Dim, dtype: torch.dtype) -> Value:
    """A mask that is shorter than the keys hides the rest of them."""
    mask = mask if mask.dtype == torch.bool else mask.to(dtype)
    if mask.ndim and below(mask.shape[-1], keys):
        return mask.pad((0, keys - mask.shape[-1]), value=False if mask.dtype == torch.bool else -math.inf)
    if mask.ndim:
        same(mask.shape[-1], keys, "the lengths of the mask and the keys")
    return mask


def _restricted(mask: Value, condition: Value) -> Value:
    return mask & condition if mask.dtype == torch.bool else mask.where(condition, -math.inf)
