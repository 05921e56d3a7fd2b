"""Scatters whose way of combining has no atomic instruction for their dtype."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonexec.builder import Value
from tritonexec.compiler.legalise.axes import positions, repeated
from tritonexec.compiler.legalise.reductions import reduce_rows
from tritonexec.errors import UnsupportedError
from tritonexec.ir.primitives import Gather, Scatter
from tritonexec.ir.symbolic.expr import upper
from tritonexec.ir.types import INTEGER_OF_WIDTH, compute_dtype
from tritonexec.options import Target

MAX_PRODUCT_PAIRS = 1 << 34


def scatter(op: Scatter, operands: Sequence[Value], target: Target) -> Value:
    base, updates, *indices = operands
    g = base.builder
    if updates.numel() == 0:
        return base
    if op.combine is None:
        return g.emit(op, *operands)
    dtype = compute_dtype(base.dtype)
    dtype = torch.int32 if dtype.itemsize < 4 else dtype
    wide = [base.to(dtype), updates.to(dtype)]
    if op.combine == "prod":
        return _product(op, wide[0], wide[1], indices, target).to(base.dtype)
    if op.combine == "sum" or not dtype.is_floating_point:
        return g.emit(op, *wide, *indices).to(base.dtype)
    keys = g.emit(op, *(_sort_keys(each, op.combine) for each in wide), *indices)
    return _mirror_negatives(keys).view(dtype).to(base.dtype)


def _mirror_negatives(bits: Value) -> Value:
    """Turns a float's sign and magnitude into two's complement order, and back."""
    return (bits ^ torch.iinfo(bits.dtype).max).where(bits < 0, bits)


def _sort_keys(x: Value, combine: str) -> Value:
    """Integers that sort as the floats do, with NaN at the winning end."""
    dtype = INTEGER_OF_WIDTH[x.dtype.itemsize]
    return _mirror_negatives(x.view(dtype)).masked_fill(x.isnan(), getattr(torch.iinfo(dtype), combine))


def _product(op: Scatter, base: Value, updates: Value, indices: Sequence[Value], target: Target) -> Value:
    """Each element of the base looks through all updates for those that are addressed to it."""
    g, count = base.builder, base.numel()
    if (pairs := upper(count * updates.numel())) > MAX_PRODUCT_PAIRS:
        raise UnsupportedError(
            f"a scatter that multiplies is limited to {MAX_PRODUCT_PAIRS} pairs of an element and an update, "
            f"got {pairs}"
        )
    addresses = g.emit(Gather(op.axes), g.arange(count).reshape(base.shape), *indices)
    addresses, factors = (repeated(each.flatten(), 0, count) for each in (addresses, updates))
    own = factors.where(addresses == positions(addresses, 0), 1)
    return base * reduce_rows("prod", own, target).reshape(base.shape)
