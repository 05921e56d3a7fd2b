"""Recovers attention that is spelled as matmul, scale, soft cap, mask, softmax and matmul.

The masks become one bias. A row that they hide wholly keeps its source's result: NaN under -inf, zeros if the
softmax is guarded, and the mean of the values under a large finite fill.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

import torch

from tritonexec.compiler.passes.pointwise_rules import before_broadcast, neutral_operand, redundant_cast
from tritonexec.compiler.passes.simplifier import Simplifier
from tritonexec.compiler.passes.softmax import Matcher
from tritonexec.compiler.passes.view_rules import VIEW_RULES
from tritonexec.compiler.rewriting import (
    Replacements,
    behind_views,
    filled,
    function_of,
    number,
    replay,
    rewrite,
)
from tritonexec.ir.graph import Graph, Node
from tritonexec.ir.primitives import Attention, Cast, Matmul, Permute, Pointwise, Reshape
from tritonexec.ir.primitives.contractions import ABSORBING
from tritonexec.ir.types import compute_dtype

HIDING = -1e4  # A fill below this is meant to give its key no weight.
HALF_MIN = torch.finfo(torch.float16).min  # Absorbs a score in float16, but not in the kernel's float32.
MAX_STEPS = 8  # Scales, masks and a cap between the first matmul and the softmax.


@dataclass(frozen=True)
class _Mask:
    """Adds `mask * factor` to the scores or, given a `fill`, puts that where `mask` equals `hides`."""

    mask: Node
    factor: float = 1
    fill: float | None = None
    hides: bool = True


@dataclass(frozen=True)
class _Scores:
    product: Node
    scale: float
    masks: tuple[_Mask, ...] = ()  # In the order that they apply.
    cap: float | None = None


def recover_attention(graph: Graph) -> Graph:
    def rule(node: Node, new: Replacements) -> Node | None:
        match = _match(graph, node) if _is_plain_matmul(node) else None
        return _attention(node, *match, new) if match else None

    return rewrite(graph, rule)


def _is_plain_matmul(node: Node) -> bool:
    return (
        isinstance(node.op, Matmul) and len(node.inputs) == 2 and node.inputs[0].type.dtype.is_floating_point
    )


def _match(graph: Graph, node: Node) -> tuple[_Scores, bool] | None:
    weights, values = node.inputs
    matcher = Matcher()
    safe = function_of(matcher.peel(weights)) == "where"
    logits = matcher.guarded_softmax(weights) if safe else matcher.softmax(weights)
    scores = logits and _scores(matcher, logits, 1.0, MAX_STEPS)
    if not scores or scores.product.type.shape[-2:] != weights.type.shape[-2:]:
        return None
    inside = set(matcher.inside)
    is_private = inside.isdisjoint([values, *(each.mask for each in scores.masks)]) and all(
        each not in graph.results and each.device == node.device and set(graph.users[each]) <= inside | {node}
        for each in inside
    )
    # A mild fill competes with what other masks add, so it cannot be swapped for an absorbing one.
    fills = {each.fill for each in scores.masks}
    is_mild = any(fill is not None and fill > ABSORBING for fill in fills)
    return (scores, safe) if is_private and not (is_mild and len(fills) > 1) else None


def _scores(matcher: Matcher, node: Node, factor: float, steps: int) -> _Scores | None:
    """Reads `node * factor` as scaled and masked scores."""
    node = matcher.peel(node)
    matcher.enter(node)
    if _is_plain_matmul(node):
        return _Scores(node, factor)
    if function_of(node) == "tanh" and steps:
        inner = _scores(matcher, node.inputs[0], 1.0, steps - 1)
        is_bare = inner is not None and not inner.masks and inner.cap is None
        return dataclasses.replace(inner, cap=factor) if inner and is_bare else None
    mark = len(matcher.inside)
    for operand, inner_factor, mask in _readings(node, factor) if steps else ():
        if scores := _scores(matcher, operand, inner_factor, steps - 1):
            return dataclasses.replace(scores, masks=(*scores.masks, mask)) if mask else scores
        del matcher.inside[mark:]
    return None


def _readings(node: Node, factor: float) -> list[tuple[Node, float, _Mask | None]]:
    """The ways to take `node` as one step on the scores: which operand they are, and what the step does."""
    if scaled := _scaled(node):
        return [(scaled[0], factor * scaled[1], None)]
    match function_of(node), node.inputs:
        case "add", (a, b):
            return [(a, factor, _Mask(b, factor)), (b, factor, _Mask(a, factor))]
        case "sub", (a, b):
            return [(a, factor, _Mask(b, -factor))]
        case "where", (condition, a, b):
            for scores, fill, hides in (a, number(b), False), (b, number(a), True):
                if fill is not None and fill * factor <= HIDING:
                    fill = (
                        ABSORBING if (fill, node.type.dtype) == (HALF_MIN, torch.float16) else fill * factor
                    )
                    return [(scores, factor, _Mask(condition, fill=fill, hides=hides))]
    return []


def _scaled(node: Node) -> tuple[Node, float] | None:
    """`(x, c)`, if `node` is `x * c` for an ordinary positive number."""
    function = function_of(node)
    for x, other in (
        (node.inputs, node.inputs[::-1]) if function == "mul" else [node.inputs] * (function == "div")
    ):
        if (value := number(other)) is not None and 1e-6 < value < 1e6:
            return x, value if function == "mul" else 1 / value
    return None


def _unscaled(node: Node, new: Replacements) -> tuple[Node, float]:
    """Takes a scale off the queries or the keys, where ONNX exporters put it."""
    x, views = behind_views(node, node.device)
    scaled = _scaled(x) if x.device == node.device else None
    return (replay(views, new[scaled[0]]), scaled[1]) if scaled else (new[node], 1)


def _attention(node: Node, scores: _Scores, safe: bool, new: Replacements) -> Node:
    (q, q_scale), (k, k_scale) = (_unscaled(each, new) for each in scores.product.inputs)
    v = new[node.inputs[1]]
    *batch, rows, columns = range(q.type.rank)
    k = node.derive(Permute((*batch, columns, rows)), k)
    v = node.derive(Reshape(q.type.shape[:-2] + v.type.shape[-2:]), v)
    dtype = functools.reduce(torch.promote_types, [q.type.dtype, v.type.dtype, node.type.dtype])
    operands = [node.derive(Cast(dtype), each) for each in (q, k, v)]
    if scores.masks:
        operands.append(_bias(scores, compute_dtype(dtype), new))
    fills = any(mask.fill is not None for mask in scores.masks)
    op = Attention(scores.scale * q_scale * k_scale, safe=safe, fills=fills, cap=scores.cap)
    result = node.derive(op, *operands)
    return node.derive(Reshape(node.type.shape), node.derive(Cast(node.type.dtype), result))


def _bias(scores: _Scores, dtype: torch.dtype, new: Replacements) -> Node:
    """Joins the masks before they are broadcast, so that the bias is never as large as the scores."""
    rules = {Pointwise: [neutral_operand, before_broadcast], Cast: [redundant_cast, before_broadcast]}
    make = functools.partial(Simplifier({**VIEW_RULES, **rules}).make, scores.product)
    bias = filled(scores.product, -0.0, dataclasses.replace(scores.product.type, dtype=dtype))
    for step in scores.masks:
        mask = new[step.mask]
        bias = make(Reshape(mask.type.shape), bias)
        if step.fill is not None:
            fill = filled(bias, min(step.fill, ABSORBING))
            bias = make(Pointwise("where"), mask, *((fill, bias) if step.hides else (bias, fill)))
            continue
        term = make(Cast(dtype), mask)
        if mask.type.dtype == torch.float16 and step.factor > 0:
            is_least = make(Pointwise("eq"), term, filled(term, HALF_MIN))
            term = make(Pointwise("where"), is_least, filled(term, ABSORBING), term)
        bias = make(Pointwise("add"), bias, make(Pointwise("mul"), term, filled(term, step.factor)))
    return make(Reshape(scores.product.type.shape), bias)
