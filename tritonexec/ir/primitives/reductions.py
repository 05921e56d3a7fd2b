"""Ops that combine the elements along an axis."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from tritonexec.ir.graph import Op
from tritonexec.ir.primitives.checks import require, require_arithmetic, require_axes, static
from tritonexec.ir.symbolic.expr import Dim
from tritonexec.ir.types import HALVES, TensorType

ARITHMETIC = ("sum", "prod")
POSITIONAL = ("argmax", "argmin")
KINDS = (*ARITHMETIC, "max", "min", *POSITIONAL)
COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}  # As pointwise functions.


def identity(kind: str, dtype: torch.dtype) -> float:
    """The value that leaves a reduction unchanged, and that an empty one gives."""
    if kind in ARITHMETIC:
        return int(kind == "prod")
    is_maximum = kind in ("max", "argmax")
    if dtype == torch.bool:
        return not is_maximum
    if dtype.is_floating_point:
        return float("-inf" if is_maximum else "inf")
    return torch.iinfo(dtype).min if is_maximum else torch.iinfo(dtype).max


def _require_accumulator(kind: str, x: TensorType) -> None:
    require(x.dtype not in (*HALVES, torch.bool), f"{kind} cannot accumulate in a half type or bool, got {x}")


@dataclass(frozen=True)
class Reduce(Op):
    """Removes `axes`, which ascend. NaN wins `max` and `min`; the first best element wins `argmax`."""

    kind: str
    axes: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(self.kind in KINDS, f"a reduction must be one of {KINDS}, got {self.kind!r}")
        require_axes(self.axes, x.rank)
        require_arithmetic(x)
        require(
            self.axes and list(self.axes) == sorted(self.axes), f"axes must ascend, got {list(self.axes)}"
        )
        if self.kind in ARITHMETIC:
            _require_accumulator(self.kind, x)
        require(
            self.kind not in POSITIONAL or len(self.axes) == 1,
            f"{self.kind} takes one axis, got {len(self.axes)}",
        )
        kept = tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes)
        return TensorType(kept, torch.int64 if self.kind in POSITIONAL else x.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        (x,) = operands
        rows = x.movedim(self.axes, tuple(range(-len(self.axes), 0))).flatten(-len(self.axes))
        if self.kind in ARITHMETIC:
            return getattr(rows, self.kind)(-1, dtype=x.dtype)
        if rows.shape[-1] == 0:
            rows = rows.new_full((*rows.shape[:-1], 1), identity(self.kind, x.dtype))
        if self.kind in POSITIONAL:
            return getattr(rows.to(torch.uint8) if x.dtype == torch.bool else rows, self.kind)(-1)
        return getattr(rows, "a" + self.kind)(-1)


@dataclass(frozen=True)
class Scan(Op):
    """A running sum or product along the last axis."""

    kind: str

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(self.kind in ARITHMETIC, f"a scan must be one of {ARITHMETIC}, got {self.kind!r}")
        require(x.rank, f"a scan needs an axis, got {x}")
        require_arithmetic(x)
        _require_accumulator(self.kind, x)
        return x

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return getattr(operands[0], "cum" + self.kind)(-1, dtype=operands[0].dtype)


@dataclass(frozen=True)
class Sort(Op):
    """The `k` largest integers along the last axis, largest first. A row must fit in a program's registers.

    Only legalising makes one, out of a `TopK`, so no saved graph holds it.
    """

    k: Dim

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(x.rank and x.dtype in (torch.int32, torch.int64), f"a sort takes rows of keys, got {x}")
        return TensorType((*x.shape[:-1], self.k), x.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].topk(static([self.k])[0]).values


@dataclass(frozen=True)
class TopK(Op):
    """The positions of the `k` best elements along the last axis, best first.

    NaN is the largest value, and equal values keep their order.
    """

    k: Dim
    largest: bool

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require(x.rank, f"top-k needs an axis, got {x}")
        require_arithmetic(x)
        return TensorType((*x.shape[:-1], self.k), torch.int64)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].argsort(dim=-1, descending=self.largest, stable=True)[..., : static([self.k])[0]]
