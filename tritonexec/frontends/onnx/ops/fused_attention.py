"""onnxruntime's attention ops, in terms of the builder's. Tensors are `[batch, heads, length, width]`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from tritonexec.builder import Value
from tritonexec.builder.measuring import check, measure
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx.lowering import Number, OperatorCall, compatible, lowers
from tritonexec.frontends.onnx.model import MICROSOFT
from tritonexec.frontends.onnx.open_sizes import exact, same, same_shape
from tritonexec.frontends.onnx.ops.attention import join_heads, split_heads
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import maximum
from tritonexec.ir.symbolic.expr import Dim


def _refuse(**options: Any) -> None:
    for name, value in options.items():
        if isinstance(value, Value) or value:
            raise UnsupportedError(f"its {name} is not supported")


def _after(past: Value | None, new: Value) -> Value:
    if past is None:
        return new
    same_shape((*past.shape[:2], past.shape[3]), (*new.shape[:2], new.shape[3]))
    return new.builder.cat([past, new], 2)


def _is_padding(mask: Value, batch: Dim, keys: Dim) -> Value:
    """`mask` has a 0 for each hidden key, or each row's end and then perhaps each row's start."""
    if mask.ndim > 1:
        require(mask.ndim <= 3, f"{mask.node.type} is not a mask of keys")
        same(mask.shape[-1], keys, "the lengths of the mask and the keys")
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) <= 0
    position, ends = mask.builder.arange(keys), mask[:, None, None, None]
    if mask.shape[0] == 2 * batch:
        return (position >= ends.narrow(0, 0, batch)) | (position < ends.narrow(0, batch, batch))
    same(mask.shape[0], batch, "the count of lengths and the batch")
    return position >= ends


def _attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    causal: int,
    scale: float,
    fill: float,
) -> Value:
    g, queries, keys = q.builder, q.shape[2], k.shape[2]
    same_shape((*k.shape[:2], k.shape[3]), (*q.shape[:2], q.shape[3]))
    same_shape(v.shape[:3], k.shape[:3])
    if mask is not None:
        fill = max(fill, torch.finfo(q.dtype).min)
        padding = g.full((), fill, q.dtype).where(_is_padding(mask, q.shape[0], keys), 0)
        bias = padding if bias is None else padding + compatible(padding, bias)[1]
    if causal:
        visible = g.arange(keys) <= g.arange(queries).unsqueeze(1) + (keys - queries)
        bias = visible if bias is None else bias.where(visible, -math.inf)
    if bias is not None:
        compatible(bias, g.zeros(*q.shape[:3], keys))
    return join_heads(q.scaled_dot_product_attention(k, v, bias, scale=scale or None))


@lowers(f"{MICROSOFT}.Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> tuple[Value | None, ...]:
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    same(x.shape[2], weights.shape[0], "the widths of the input and the weights")
    widths = list(qkv_hidden_sizes) or [exact(weights.shape[1]) // 3] * 3
    q, k, v = (split_heads(each, num_heads) for each in x.linear(weights.T, bias).split(widths, 2))
    if past is not None:
        k, v = _after(past[0], k), _after(past[1], v)
    present = x.builder.stack([k, v]) if k.shape == v.shape else None
    return _attend(q, k, v, mask, attention_bias, unidirectional, scale, mask_filter_value), present


def _require_a_key_for_each_query(queries: Dim, keys: Dim) -> None:
    if isinstance(keys - queries, int) and keys != queries:
        raise UnsupportedError(
            f"onnxruntime's providers disagree on a causal mask for {queries} queries and {keys} new keys: "
            "the CPU's aligns the first query with the first key, and CUDA's the last with the last. Pass "
            "the earlier keys as past_key, or the mask as attention_bias"
        )
    same(keys, queries)


@lowers(f"{MICROSOFT}.MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Value, ...]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if key is None:  # All three are packed, as [batch, length, heads, 3, width].
        query, key, value = (each.flatten(2) for each in query.unbind(3))
    elif value is None:
        key, value = (each.flatten(2) for each in key.unbind(3))
    assert key is not None and value is not None
    width = query.shape[2]

    def heads(x: Value, start: Dim) -> Value:
        if x.ndim == 4:  # A cross-attention's keys, kept from an earlier step.
            return x
        return split_heads(x if bias is None else x + bias.narrow(0, start, x.shape[2]), num_heads)

    q, k, v = heads(query, 0), heads(key, width), heads(value, 2 * width)
    if unidirectional and q.shape[2] != 1:  # One query sees every key, on all providers.
        _require_a_key_for_each_query(q.shape[2], k.shape[2])
    k, v = _after(past_key, k), _after(past_value, v)
    return _attend(q, k, v, mask, attention_bias, unidirectional, scale, mask_filter_value), k, v


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """`positions` is `[batch, length]`. The tables say how much of each head turns."""
    g, half = x.builder, exact(cos.shape[1])
    cos, sin = (positions.embedding(table).unsqueeze(1) for table in (cos, sin))
    turning, rest = x[..., : 2 * half], x[..., 2 * half :]
    if interleaved:
        a, b = turning[..., ::2], turning[..., 1::2]
        turned = g.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)
    else:
        a, b = turning.chunk(2, -1)
        turned = turning * g.cat([cos, cos], -1) + g.cat([-b, a], -1) * g.cat([sin, sin], -1)
    return g.cat([turned, rest], -1)


@lowers(f"{MICROSOFT}.RotaryEmbedding")
def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    if rotary_embedding_dim:
        cos, sin = (each[:, : rotary_embedding_dim // 2] for each in (cos, sin))
    heads = x if x.ndim == 4 else split_heads(x, num_heads or exact(x.shape[2]) // (2 * exact(cos.shape[1])))
    batch, _, length, _ = heads.shape
    if positions.ndim < 2:  # The first token's position.
        positions = positions.reshape(1, 1) + x.builder.arange(length)
    else:
        same_shape(positions.shape, (batch, length))
    turned = _rotated(heads, positions, cos, sin, interleaved)
    return turned if x.ndim == 4 else join_heads(turned)


@lowers(f"{MICROSOFT}.GroupQueryAttention")
def group_query_attention(
    call: OperatorCall,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    longest: Number,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    *further: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    softcap: float = 0.0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> tuple[Value, ...]:
    """Each row's new keys end at its last position. The cache grows only if it is shorter than `longest`.

    A layer that shares another's cache passes no new keys: its past has those of its queries too.
    """
    _refuse(qk_output=qk_output, thirteenth_input=len(further))
    g, (batch, length, _) = call.g, query.shape
    if key is None or value is None:
        q, k, v = split_heads(query, num_heads + 2 * kv_num_heads).split([num_heads, *[kv_num_heads] * 2], 1)
    else:
        q, k, v = split_heads(query, num_heads), *(split_heads(each, kv_num_heads) for each in (key, value))
        is_shared = k.shape[2] == 0 and past_key is not None
        same_shape(k.shape, (batch, kv_num_heads, 0 if is_shared else length, q.shape[3]))
        same_shape(v.shape, k.shape)
    same(last_positions.numel(), batch, "the count of lengths and the batch")
    ends = last_positions.reshape(batch, 1).long() + 1
    starts = (ends - length).clamp(min=0)  # A first prompt that is padded ends before its last token.
    positions = starts + g.arange(length)
    if do_rotary:
        require(cos is not None and sin is not None, "do_rotary needs the tables of cosines and sines")
        turns = positions if position_ids is None else position_ids
        q, k = (
            each if each.shape[2] == 0 else _rotated(each, turns, cos, sin, rotary_interleaved)  # type: ignore[arg-type]
            for each in (q, k)
        )

    room: Dim = measure(longest) if isinstance(longest, Value) else longest  # type: ignore[assignment]
    room = room if past_key is None else maximum(room, past_key.shape[2])
    check((ends > 0) & (starts + length <= room), "a sequence's length in seqlens_k does not fit its cache")
    kept = ends if k.shape[2] == 0 else starts
    k, v = (_cache(past, new, kept, room) for past, new in ((past_key, k), (past_value, v)))
    slot, position = g.arange(room), positions[:, None, :, None]
    mask = (slot <= position) & (slot < ends[:, None, None])
    if local_window_size > 0:
        mask &= slot > position - local_window_size
    if attention_bias is not None:
        bias = attention_bias.pad([0, room - attention_bias.shape[3]])
        mask = bias.reshape(*bias.shape[:3], room).where(mask, -math.inf)
    if softcap or smooth_softmax > 0 or head_sink is not None:
        sink = g.zeros(num_heads) if smooth_softmax > 0 and head_sink is None else head_sink
        return join_heads(_attend_in_steps(q, k, v, mask, scale, softcap, sink)), k, v
    return join_heads(q.scaled_dot_product_attention(k, v, mask, scale=scale or None, enable_gqa=True)), k, v


def _cache(past: Value | None, new: Value, starts: Value, room: Dim) -> Value:
    """Each row's past up to its start, then the new entries, then zeros."""
    g, (batch, heads, length, width) = new.builder, new.shape
    offset = (g.arange(room) - starts)[:, None, :, None]
    if length == 0:
        written = g.zeros(batch, heads, room, width, dtype=new.dtype)
    else:
        index = offset.clamp(min=0).clamp(max=length - 1).expand(batch, heads, room, width)
        written = new.gather(2, index).where(offset < length, 0)
    if past is None:
        return written
    same_shape((*past.shape[:2], past.shape[3]), (batch, heads, width))
    return past.pad([0, 0, 0, room - past.shape[2]]).reshape(written.shape).where(offset < 0, written)


def _attend_in_steps(
    q: Value, k: Value, v: Value, mask: Value, scale: float, softcap: float, sink: Value | None
) -> Value:
    """A sink is one more score for each head, which takes its share of the softmax and has no value."""
    k, v = (each.repeat_interleave(exact(q.shape[1]) // exact(k.shape[1]), 1) for each in (k, v))
    scores = (q @ k.mT).float() * (scale or exact(q.shape[3]) ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if sink is not None:
        scores = q.builder.cat([scores, sink.float()[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return scores.softmax(3).narrow(3, 0, k.shape[2]).to(v.dtype) @ v
