"""Operands in the type that a reduction or a norm computes in."""

from __future__ import annotations

from tritonexec.builder.core import Value
from tritonexec.builder.promotion import Scalar, cast, lift
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.types import compute_dtype


def widened(x: Value) -> Value:
    """`x`, as float32 if it has a half type."""
    return cast(x, compute_dtype(x.dtype))


def floating(x: Value) -> Value:
    """`widened`, for an op that is defined on floats only."""
    require(x.dtype.is_floating_point, f"needs a float type, got {x.node.type}")
    return widened(x)


def number(like: Value, value: Scalar) -> Value:
    """A number or a size as a value of rank 0, in the dtype of `like`."""
    return lift(like.builder, value, like.dtype)
