"""Attention that the flash kernel cannot take, or that leaves most of a GPU idle."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch

from tritonexec.builder import Value
from tritonexec.compiler.legalise.axes import in_chunks, positions, repeated
from tritonexec.compiler.legalise.matmuls import matmul
from tritonexec.compiler.legalise.reductions import reduce_rows
from tritonexec.ir.primitives import Attention, Matmul
from tritonexec.ir.primitives.contractions import ABSORBING
from tritonexec.ir.symbolic.algebra import ceil_div
from tritonexec.ir.symbolic.expr import upper
from tritonexec.ir.symbolic.indices import product
from tritonexec.options import Target

_MIN_SPLIT_KEYS = 2048
_MIN_KEYS_PER_PART = 512


def attention(op: Attention, operands: Sequence[Value], target: Target) -> Value:
    q, k, *_ = operands
    result, keys = op.infer(*(each.node.type for each in operands)), k.shape[-2]
    if keys == 0:
        return q.builder.full(result.shape, 0, result.dtype)
    if q.dtype == torch.float64 or q.shape[-1] == 0:
        return _unfused(op, operands, target).to(result.dtype)
    programs = upper(product(q.shape[:-2])) * -(-upper(q.shape[-2]) // 16)
    parts = min(2 * target.sm_count // programs, upper(keys) // _MIN_KEYS_PER_PART, 32)
    if upper(keys) < _MIN_SPLIT_KEYS or parts < 4 or op.causal or op.part != "whole":
        return q.builder.emit(op, *operands)
    return _split_keys(op, operands, parts).to(result.dtype)


def _split_keys(op: Attention, operands: Sequence[Value], parts: int) -> Value:
    """Attends to each range of keys apart, and weighs the results by their softmax denominators."""
    q, k, v, *bias = operands
    g, keys = q.builder, k.shape[-2]
    length = ceil_div(keys, 64 * parts) * 64
    if not bias and parts * length != keys:
        bias = [g.full((*q.shape[:-1], keys), 0, torch.float32)]
    split = (
        repeated(q, -3, parts),
        *(in_chunks(each, -2, parts, length, 0) for each in (k, v)),
        *(in_chunks(each, -1, parts, length, -math.inf).transpose(-2, -3) for each in bias),
    )
    partial, normalisers = (
        g.emit(dataclasses.replace(op, safe=True, part=part), *split) for part in ("partial", "logsumexp")
    )
    weights, total = _exponentials(repeated(normalisers, -1, v.shape[-1]).movedim(-3, -1), op.safe)
    return reduce_rows("sum", weights * partial.movedim(-3, -1)) / total


def _unfused(op: Attention, operands: Sequence[Value], target: Target) -> Value:
    q, k, v, *bias = (each.to(torch.float64) for each in operands)
    scores = matmul(Matmul(torch.float64), (q, k.mT), target) * op.scale
    if op.cap is not None:
        scores = scores.tanh() * op.cap
    for each in bias:
        scores = each.where(each <= ABSORBING, scores + each) if op.fills else scores + each
    if op.causal:
        scores = scores.where(positions(scores, -1) <= positions(scores, -2), -math.inf)
    weights, total = _exponentials(scores, op.safe, target)
    return matmul(Matmul(torch.float64), (weights, v), target) / total.unsqueeze(-1)


def _exponentials(scores: Value, safe: bool, target: Target | None = None) -> tuple[Value, Value]:
    """A softmax's numerators and denominator along the last axis. If `safe`, an empty row has 0 over 1."""
    best = reduce_rows("max", scores, target)
    empty = best == -math.inf
    weights = (scores - (best.masked_fill(empty, 0) if safe else best).unsqueeze(-1)).exp()
    total = reduce_rows("sum", weights, target)
    return weights, total.masked_fill(empty, 1) if safe else total
