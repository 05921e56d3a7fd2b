"""Attention that the flash kernel cannot take, or that leaves most of a GPU idle."""

from __future__ import annotations

import dataclasses
import math

import torch

from tritonexec.compiler.legalise.matmuls import matmul
from tritonexec.compiler.legalise.nodes import apply, cast, full, in_chunks, move, positions, spread
from tritonexec.compiler.legalise.reductions import along_last, reduce
from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Attention, Matmul
from tritonexec.ir.primitives.contractions import ABSORBING
from tritonexec.ir.symbolic.algebra import ceil_div
from tritonexec.ir.symbolic.expr import upper
from tritonexec.ir.symbolic.indices import product
from tritonexec.ir.types import TensorType
from tritonexec.options import Target

_MIN_SPLIT_KEYS = 2048
_MIN_KEYS_A_PART = 512


def attention(node: Node, target: Target) -> Node:
    assert isinstance(node.op, Attention)
    q, k, *_ = node.inputs
    keys = k.type.shape[-2]
    if keys == 0:
        return full(node, 0)
    if q.type.dtype == torch.float64 or q.type.shape[-1] == 0:
        return _spelled_out(node, node.op, target)
    programs = upper(product(q.type.shape[:-2])) * -(-upper(q.type.shape[-2]) // 16)
    parts = min(2 * target.sm_count // programs, upper(keys) // _MIN_KEYS_A_PART, 32)
    if upper(keys) < _MIN_SPLIT_KEYS or parts < 4 or node.op.causal or node.op.part != "whole":
        return node
    return _split_keys(node, node.op, parts)


def _split_keys(node: Node, op: Attention, parts: int) -> Node:
    """Attends to each range of keys apart, and weighs the results by their softmax denominators."""
    q, k, v, *given = node.inputs
    keys = k.type.shape[-2]
    length = ceil_div(keys, 64 * parts) * 64
    unbiased = (
        []
        if parts * length == keys
        else [full(node, 0, TensorType((*q.type.shape[:-1], keys), torch.float32))]
    )
    bias = [move(in_chunks(each, -1, parts, length, -math.inf), -2, -3) for each in given or unbiased]
    operands = (
        spread(q, -3, parts),
        in_chunks(k, -2, parts, length, 0),
        in_chunks(v, -2, parts, length, 0),
        *bias,
    )
    partial, normalisers = (
        node.derive(dataclasses.replace(op, safe=True, part=part), *operands)
        for part in ("partial", "logsumexp")
    )
    weights = move(spread(normalisers, -1, v.type.shape[-1]), -3, -1)
    weights, total = _exponentials(weights, op.safe)
    mixed = along_last("sum", apply("mul", weights, move(partial, -3, -1)))
    return cast(apply("div", mixed, total), node.type.dtype)


def _spelled_out(node: Node, op: Attention, target: Target) -> Node:
    q, k, v, *bias = (cast(each, torch.float64) for each in node.inputs)
    scores = apply(
        "mul", matmul(node.derive(Matmul(torch.float64), q, move(k, -1, -2)), target, False), op.scale
    )
    if op.cap is not None:
        scores = apply("mul", apply("tanh", scores), op.cap)
    for each in bias:
        scores = apply("add", scores, each)
        if op.fills:
            scores = apply("where", apply("le", each, ABSORBING), each, scores)
    if op.causal:
        scores = apply("where", apply("le", positions(scores, -1), positions(scores, -2)), scores, -math.inf)
    weights, total = _exponentials(scores, op.safe, target)
    mixed = matmul(node.derive(Matmul(torch.float64), weights, v), target, False)
    return cast(apply("div", mixed, spread(total, -1, v.type.shape[-1])), node.type.dtype)


def _exponentials(scores: Node, safe: bool, target: Target | None = None) -> tuple[Node, Node]:
    """A softmax's numerators and denominator along the last axis. If `safe`, an empty row has 0 over 1."""

    def across(kind: str, x: Node) -> Node:
        return along_last(kind, x) if target is None else reduce(along_last(kind, x), target)

    best = across("max", scores)
    empty = apply("eq", best, -math.inf)
    shift = apply("where", empty, 0, best) if safe else best
    weights = apply("exp", apply("sub", scores, spread(shift, -1, scores.type.shape[-1])))
    total = across("sum", weights)
    return weights, apply("where", empty, 1, total) if safe else total
