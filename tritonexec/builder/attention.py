"""Scaled dot-product attention."""

from __future__ import annotations

import math

import torch

from tritonexec.builder.arguments import broadcast_shapes
from tritonexec.builder.core import Value, op
from tritonexec.builder.operands import number
from tritonexec.errors import UnsupportedError
from tritonexec.ir.primitives import Attention
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.expr import Dim


@op
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """A mask and `is_causal` may be combined. A query that sees no key gives zeros."""
    if dropout_p:
        raise UnsupportedError("dropout in attention is for training: call eval() on the module")
    operands = [query, key, value]
    require(all(x.ndim >= 2 + enable_gqa for x in operands), "the query, key or value has too few axes")
    if enable_gqa:
        operands[1:] = [_share_heads(x, query.shape[-3]) for x in (key, value)]
    batch = broadcast_shapes(*(x.shape[:-2] for x in operands))
    operands = [x.expand((*batch, *x.shape[-2:])) for x in operands]
    if attn_mask is not None:
        operands.append(_bias(attn_mask, query).expand((*batch, query.shape[-2], key.shape[-2])))
    scale = _default_scale(query.shape[-1]) if scale is None else float(scale)
    return query.builder.emit(Attention(scale, bool(is_causal)), *operands)


def _default_scale(head_size: Dim) -> float:
    if not isinstance(head_size, int):
        raise UnsupportedError(f"attention with the dynamic head size {head_size} needs an explicit scale")
    return 1 / math.sqrt(head_size or 1)


def _share_heads(x: Value, heads: Dim) -> Value:
    """A view of `x` in which each head is repeated for the run of query heads that uses it."""
    own = x.shape[-3]
    if own in (1, heads):
        return x
    require(own != 0 and heads % own == 0, f"{heads} query heads cannot share {own} key and value heads")
    return x.repeat_interleave(heads // own, -3)


def _bias(mask: Value, query: Value) -> Value:
    if mask.dtype != torch.bool:
        return mask
    return mask.builder.where(mask, number(query, 0), number(query, -math.inf))
