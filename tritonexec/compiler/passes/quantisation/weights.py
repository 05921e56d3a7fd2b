"""Quantised weights: finds those that a source spells out, and makes those that `weights=` asks for."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from tritonexec.builder import Value
from tritonexec.compiler.passes.constants import store, supersede
from tritonexec.compiler.passes.folding import static_value
from tritonexec.compiler.passes.quantisation.affine import as_affine
from tritonexec.compiler.rewriting import (
    MAX_VIEWS,
    Replacements,
    is_remapped,
    operand_op,
    rewrite,
    values_for,
)
from tritonexec.ir.graph import Constant, Graph, Node
from tritonexec.ir.primitives import Cast, Expand, Gather, Matmul, Permute, View
from tritonexec.ir.primitives.pointwise import is_widening
from tritonexec.ir.primitives.quantised import Quantised
from tritonexec.ir.symbolic.expr import Var, upper, variables
from tritonexec.ir.symbolic.indices import loop_index
from tritonexec.ir.types import FLOAT8, FLOATS, FLOATS_UP_TO_32

MIN_DEPTH, MIN_COLUMNS = 32, 16  # A smaller weight, such as a router's, saves little and matters much.
INT4_GROUP = 64
PARTS = ("codes", "zero", "scale")


def quantised_matrix(weight: Node) -> Node | None:
    """The node behind a matmul's right operand, if that is a quantised matrix and nothing more."""
    is_plain = weight.op == Permute((1, 0)) and isinstance(operand_op(weight), Quantised)
    return weight.inputs[0] if is_plain else None


def find_quantised_weights(graph: Graph) -> Graph:
    axes = {node: axis for node, axis in _weights(graph) if node.inputs}

    def rule(node: Node, new: Replacements) -> Node | None:
        if node not in axes:
            return None
        (weight,) = values_for(node, node)
        found = _recognised(weight.movedim(axes[node], -1))
        return None if found is None else found.movedim(-1, axes[node]).node

    return rewrite(graph, rule)


def _quantised(weight: Value, recipe: str, bits: int, *tensors: torch.Tensor) -> Value:
    node = weight.node
    parts = (store(node, each, f"{recipe} {name}", [node]) for name, each in zip(PARTS, tensors, strict=True))
    return Value(weight.builder, node.derive(Quantised(weight.dtype, bits), *parts))


def _recognised(weight: Value) -> Value | None:
    found, (*rows, depth) = as_affine(weight.node), weight.shape
    if not found or not isinstance(depth, int) or (codes := static_value(found.codes.node)) is None:
        return None

    def is_group(size: int) -> bool:
        member = Var("member", size)
        return found.is_same_along((*loop_index(rows), Var("group", depth // size) * size + member), member)

    size = next((size for size in range(depth, 1, -1) if depth % size == 0 and is_group(size)), None)
    if size is None:
        return None
    shape = (*codes.shape[:-1], depth // size)
    zero, scale = (
        torch.full(shape, default) if part is None else static_value(part[..., ::size].node)
        for part, default in ((found.zero, 0.0), (found.scale, 1.0))
    )
    if zero is None or scale is None:
        return None
    bits, shift = 8, 0
    if codes.dtype not in FLOAT8:
        least, most = map(int, codes.aminmax())
        if most - least > 255:
            return None
        if most - least < 16 and depth % 8 == 0:
            # The usual ranges keep one form, whatever codes a weight happens to use.
            bits, shift = 4, next(x for x in (-8, 0, -128, least) if x <= least and most < x + 16)
        elif least < -128 or most > 127:
            shift = least + 128
        codes = (codes.short() - shift if codes.itemsize == 1 else codes - shift).to(torch.int8)
    result = _quantised(weight, "found", bits, codes, zero - shift, scale)
    stored = Value(weight.builder, result.node.inputs[0])
    supersede(found.codes.node, (stored.long() + shift if shift else stored).to(found.codes.dtype).node)
    return result


def quantise_weights(graph: Graph, kind: str | None) -> Graph:
    """Rounds to nearest. A weight that anything but products and lookups reads is left alone."""
    axes: dict[Node, set[int]] = {}
    for node, axis in _weights(graph, with_convolutions=False) if kind else ():
        if isinstance(node.op, Constant) and _is_only_multiplied(graph, node):
            axes.setdefault(node, set()).add(axis)

    def rule(node: Node, new: Replacements) -> Node | None:
        if len(axes.get(node, ())) != 1 or not isinstance(node.op, Constant):
            return None
        (axis,), (weight,) = axes[node], values_for(node, node)
        rows = weight.movedim(axis, -1)
        if rows.ndim < 2 or upper(rows.shape[-1]) < MIN_DEPTH or upper(rows.shape[-2]) < MIN_COLUMNS:
            return None
        if (parts := _rounded(node.op.tensor.movedim(axis, -1), str(kind))) is None:
            return None
        return supersede(node, _quantised(rows, str(kind), *parts).movedim(-1, axis).node)

    return rewrite(graph, rule)


def _rounded(rows: torch.Tensor, kind: str) -> tuple[int, torch.Tensor, torch.Tensor, torch.Tensor] | None:
    """The bits of a code, and the codes, zeros and scales. None if the weight is not finite."""
    depth = rows.shape[-1]
    is_int4 = kind == "int4" and depth % 8 == 0
    groups = rows.unflatten(-1, (-1, math.gcd(depth, INT4_GROUP) if is_int4 else depth))
    least, most = (each.float() for each in groups.aminmax(dim=-1))
    extreme = most.where(most > -least, least)
    if not extreme.isfinite().all():
        return None
    if is_int4:  # The extreme gets the code -8, so that none of the 16 is wasted.
        scale, limits = (extreme / -8).to(rows.dtype).float(), (-8, 7)
    else:
        largest = 448 if kind == "float8" else 127
        scale, limits = extreme.abs() / largest, (-largest, largest)
    steps = (groups / scale.masked_fill(scale == 0, 1)[..., None]).clamp_(*limits).flatten(-2)
    zero = torch.full_like(scale, 8 if is_int4 else 0)
    if kind == "float8":
        return 8, steps.to(torch.float8_e4m3fn), zero, scale
    codes = steps.round_().to(torch.int8)
    return (4, codes.add_(8), zero, scale) if is_int4 else (8, codes, zero, scale)


def _weights(graph: Graph, with_convolutions: bool = True) -> Iterator[tuple[Node, int]]:
    """The float values that products sum over, behind lookups and repeats, each with that axis."""
    for matmul in graph.nodes:
        if not isinstance(matmul.op, Matmul) or matmul.inputs[1].type.dtype not in FLOATS_UP_TO_32:
            continue
        left, node = matmul.inputs[:2]
        if not with_convolutions and is_remapped(left, left.device):
            continue
        index = loop_index(node.type.shape)
        k, depth, found = index[-2], node.type.shape[-2], (node, len(index) - 2)
        for _ in range(MAX_VIEWS if isinstance(k, Var) and node.type.shape[-1] != 1 else 0):
            if isinstance(node.op, View):
                index = node.op.source_index(index, node.inputs[0].type.shape)
            elif isinstance(node.op, Gather):
                index = tuple(0 if axis is None else index[axis] for axis in node.op.axes)
            elif not _is_widening_float(node):
                break
            node = node.inputs[0]
            along = [axis for axis, each in enumerate(index) if k in variables(each)]
            if len(along) != 1 or index[along[0]] is not k or node.type.shape[along[0]] != depth:
                break
            found = node, along[0]
        if isinstance(k, Var) and not isinstance(found[0].op, Expand | Gather):
            yield found


def _is_widening_float(node: Node) -> bool:
    source = node.inputs[0].type.dtype if isinstance(node.op, Cast) else None
    return source in FLOATS and is_widening(source, node.type.dtype)


def _is_only_multiplied(graph: Graph, node: Node) -> bool:
    """Whether only products and lookups of rows, as of a tied embedding, read `node`."""
    return node not in graph.results and all(
        _is_only_multiplied(graph, user)
        if isinstance(user.op, View) or _is_widening_float(user)
        else isinstance(user.op, Gather) or (isinstance(user.op, Matmul) and user.inputs[0] is not node)
        for user in graph.users[node]
    )
