"""Stores each quantised weight in the order that loads best, and writes out how a kernel decodes it."""

from __future__ import annotations

import dataclasses
import functools

import torch

from tritonexec.builder import Value
from tritonexec.compiler.kernel import FEW_ROWS
from tritonexec.compiler.passes.constants import store, supersede, weight_of
from tritonexec.compiler.rewriting import MAX_VIEWS, Replacements, rewrite, values_for, with_bias
from tritonexec.ir.graph import Graph, Node
from tritonexec.ir.primitives import Cast, Gather, Matmul, Permute, Reshape
from tritonexec.ir.primitives.quantised import Quantised
from tritonexec.ir.symbolic.expr import lower, upper
from tritonexec.ir.types import HALVES

_PLANES = (64, 32, 16)  # How far apart along K the codes of one word may lie, the best first.


def pack_weights(graph: Graph) -> Graph:
    @functools.cache
    def factors(node: Node) -> tuple[Value, Value]:
        """The centred codes and the scales, in float32 and in the weight's shape."""
        assert isinstance(node.op, Quantised)
        codes, *_ = parts = values_for(node, *node.inputs)
        plane = _plane(graph, node)

        def spread(part: Value) -> Value:
            axis = -1 if plane == 1 else -2  # Tensor cores read one group of many rows at a time.
            tensor = _narrowest(weight_of(part.node)).movedim(-1, axis)
            values = Value(part.builder, store(node, tensor, f"narrow{axis}", [part.node]))
            values = values.movedim(axis, -1).float()
            supersede(part.node, values.node)
            return values.repeat_interleave(codes.shape[-1] // part.shape[-1], -1)

        zero, scale = map(spread, parts[1:])
        if node.op.bits == 8:
            return codes.float() - zero, scale
        words = store(node, _words(weight_of(codes.node), plane), f"words{plane}", [codes.node])
        biased, bias = _nibbles(Value(codes.builder, words), plane)
        supersede(codes.node, (biased - bias).to(torch.int8).node)
        centred = biased - (bias + zero) if _has_whole_zeros(node) else biased - bias - zero
        # Codes that tensor cores can take as they are let the scale follow each group's sum.
        return centred if plane == 1 else centred.to(node.op.dtype).float(), scale

    def rule(node: Node, new: Replacements) -> Node | None:
        if isinstance(node.op, Quantised):
            codes, scale = factors(node)
            return (codes * scale).to(node.op.dtype).node
        if isinstance(node.op, Matmul) and (path := _path_to_rows_with_one_scale(node.inputs[1])):
            left, _, *bias = values_for(node, *new[node].inputs)
            codes, scale = (Value(left.builder, part.node) for part in factors(path[0]))
            for step in path[1:]:
                indices = [Value(left.builder, new[each]) for each in step.inputs[1:]]
                if not isinstance(step.op, Cast):
                    codes, scale = (left.builder.emit(step.op, part, *indices) for part in (codes, scale))
            product = dataclasses.replace(node.op, dtype=torch.float32)
            total = left.builder.emit(product, left, codes.to(left.dtype)) * scale.narrow(-2, 0, 1)
            return with_bias(total, bias).to(node.type.dtype).node
        return None

    return rewrite(graph, rule)


def _path_to_rows_with_one_scale(operand: Node) -> list[Node]:
    """From a weight to this right operand, if each of its columns has one scale, which can follow the sum."""
    path, k = [operand], operand.type.rank - 2
    while len(path) < MAX_VIEWS and not isinstance(op := path[-1].op, Quantised):
        if isinstance(op, Permute):
            k = op.order[k]
        elif isinstance(op, Gather) and k in op.axes:
            k = op.axes.index(k)
        elif isinstance(op, Reshape) and path[-1].type.shape[-2:] == path[-1].inputs[0].type.shape[-2:]:
            k += path[-1].inputs[0].type.rank - path[-1].type.rank
        elif not isinstance(op, Cast):
            return []
        path.append(path[-1].inputs[0])
    weight = path[-1]
    if not isinstance(op, Quantised) or k != weight.type.rank - 1 or weight.inputs[2].type.shape[-1] != 1:
        return []
    return path[::-1] if _has_whole_zeros(weight) else []


def _has_whole_zeros(weight: Node) -> bool:
    """Whether the centred codes are integers that even bfloat16 holds."""
    zero = weight_of(weight.inputs[1])
    return zero.equal(zero.round().clamp(-128, 128))


def _narrowest(tensor: torch.Tensor) -> torch.Tensor:
    """The same numbers in the smallest type that holds them."""
    candidates = (tensor.to(dtype) for dtype in (torch.int8, *HALVES))
    return next((each for each in candidates if each.float().equal(tensor)), tensor)


def _plane(graph: Graph, weight: Node) -> int:
    """How far apart along K the eight codes of a word lie.

    A GEMV's thread wants neighbours, and so do large tiles. A product of a few rows takes long steps, and
    decodes the first nibble of many words, then the second, and so on, with no exchange between threads.
    """
    assert isinstance(weight.op, Quantised)
    depth, groups = (upper(each.type.shape[-1]) for each in (weight, weight.inputs[2]))
    users = [user for view in graph.users[weight] for user in graph.users[view]]
    rows = [user.type.shape[-2] if isinstance(user.op, Matmul) else 1 for user in users]
    has_few_rows = rows and all(lower(each) > 1 and upper(each) <= FEW_ROWS for each in rows)
    if (
        not has_few_rows
        or weight.op.bits != 4
        or weight.op.dtype not in HALVES
        or not _has_whole_zeros(weight)
    ):
        return 1
    return next((each for each in _PLANES if depth // groups % each == depth % (8 * each) == 0), 1)


def _words(codes: torch.Tensor, plane: int) -> torch.Tensor:
    """Eight codes in each int32, the first in the lowest bits."""
    eights = codes.view(torch.uint8).unflatten(-1, (-1, 8, plane)).mT
    return (eights[..., ::2] | eights[..., 1::2] << 4).flatten(-3).contiguous().view(torch.int32)


def _nibbles(words: Value, plane: int) -> tuple[Value, Value]:
    """Each nibble plus a power of two, as a float, and that power.

    A nibble stays where it lies in its half of the word, and gets the exponent at which its last bit counts
    one. That takes one logical instruction, where a shift, a mask and a conversion take three.
    """
    place = words.builder.arange(8).int().unsqueeze(-1)
    shift = (place & 3) * 4
    exponent = (150 - shift) << 23
    bits = (words.unflatten(-1, (-1, 1, plane)) >> (place & 4) * 4) & (15 << shift) | exponent
    biased, bias = (each.expand(bits.shape).flatten(-3).view(torch.float32) for each in (bits, exponent))
    return biased, bias
