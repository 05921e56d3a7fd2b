"""Checks that the primitives' type rules share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tritonexec.errors import GraphError
from tritonexec.ir.types import FLOAT8, TensorType


def require(condition: object, problem: str) -> None:
    if not condition:
        raise GraphError(problem)


def require_arithmetic(*operands: TensorType) -> None:
    for x in operands:
        if x.dtype in FLOAT8:
            raise GraphError(f"float8 only stores values: cast {x} to a wider type to compute with it")


def require_axes(axes: Sequence[int], rank: int) -> None:
    valid = len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes)
    require(valid, f"{list(axes)} are not distinct axes of a tensor of rank {rank}")


def static(dims: Sequence[Any]) -> list[int]:
    """Dimensions as plain ints, for torch. Ops are evaluated only once their symbols have values."""
    return [int(size) for size in dims]
