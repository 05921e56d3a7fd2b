"""Scatters whose way of combining has no atomic instruction for their dtype."""

from __future__ import annotations

import torch

from tritonexec.compiler.legalise.nodes import apply, cast, positions, reshape, spread
from tritonexec.compiler.legalise.reductions import along_last, reduce
from tritonexec.errors import UnsupportedError
from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Bitcast, Gather, Iota, Scatter
from tritonexec.ir.symbolic.expr import upper
from tritonexec.ir.types import compute_dtype
from tritonexec.options import Target

MAX_PRODUCT_PAIRS = 1 << 34


def scatter(node: Node, target: Target) -> Node:
    assert isinstance(node.op, Scatter)
    base, updates, *indices = node.inputs
    if updates.type.numel == 0:
        return base
    if node.op.combine is None:
        return node
    dtype = compute_dtype(node.type.dtype)
    dtype = torch.int32 if dtype.itemsize < 4 else dtype
    base, updates = cast(base, dtype), cast(updates, dtype)
    if node.op.combine == "prod":
        return cast(_product(node, node.op, base, updates, target), node.type.dtype)
    if node.op.combine == "sum" or not dtype.is_floating_point:
        return cast(node.derive(node.op, base, updates, *indices), node.type.dtype)
    keys = node.derive(node.op, *(_ordered(each, node.op.combine) for each in (base, updates)), *indices)
    return cast(node.derive(Bitcast(dtype), _mirror_negatives(keys)), node.type.dtype)


def _mirror_negatives(bits: Node) -> Node:
    return apply(
        "where", apply("lt", bits, 0), apply("bitwise_xor", bits, torch.iinfo(bits.type.dtype).max), bits
    )


def _ordered(x: Node, combine: str) -> Node:
    """Integers that sort as the floats do, with NaN at the winning end."""
    dtype = torch.int32 if x.type.dtype == torch.float32 else torch.int64
    keys = _mirror_negatives(x.derive(Bitcast(dtype), x))
    return apply("where", apply("ne", x, x), getattr(torch.iinfo(dtype), combine), keys)


def _product(node: Node, op: Scatter, base: Node, updates: Node, target: Target) -> Node:
    """Each element of the base looks through all updates for its own."""
    cells, count = base.type.numel, updates.type.numel
    if upper(cells * count) > MAX_PRODUCT_PAIRS:
        raise UnsupportedError(
            f"node {node.origin.name!r} ({node.origin.op}): a scatter that multiplies is limited to "
            f"{MAX_PRODUCT_PAIRS} pairs of an element and an update"
        )
    addresses = node.derive(
        Gather(op.axes), reshape(node.derive(Iota(cells)), base.type.shape), *node.inputs[2:]
    )
    addresses, factors = (spread(reshape(each, (count,)), 0, cells) for each in (addresses, updates))
    own = apply("where", apply("eq", addresses, positions(addresses, 0)), factors, 1)
    return apply("mul", base, reshape(reduce(along_last("prod", own), target), base.type.shape))
