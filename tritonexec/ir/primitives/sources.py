"""Tensors that are computed from nothing."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from tritonexec.ir.graph import Op
from tritonexec.ir.primitives.checks import require, static
from tritonexec.ir.symbolic.expr import Dim, Expr
from tritonexec.ir.types import TensorType


@dataclass(frozen=True)
class Full(Op):
    """One value everywhere: a number, converted to the dtype as a cast would, or a size."""

    type: TensorType
    value: Dim | float = field(compare=False)
    spelling: object = field(default=None, repr=False)  # Tells -0.0 from 0.0, and makes NaN equal NaN.

    def __post_init__(self) -> None:
        if not isinstance(self.value, Expr):
            object.__setattr__(self, "value", convert(self.value, self.type.dtype))
        object.__setattr__(self, "spelling", self.value if isinstance(self.value, Expr) else repr(self.value))

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return torch.tensor(self.value, dtype=self.type.dtype).expand(static(self.type.shape))


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2, ... as int64."""

    length: Dim

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType((self.length,), torch.int64)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return torch.arange(*static([self.length]))


def convert(value: float, dtype: torch.dtype) -> float:
    """The Python number that `value` becomes in `dtype`."""
    require(isinstance(value, int | float), f"expected a number, got {value!r}")
    source = torch.float64 if isinstance(value, float) else torch.int64
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        require(0 <= value < 1 << 64, "an integer is too large for any dtype")
        source = torch.uint64
    return torch.tensor(value, dtype=source, device="cpu").to(dtype).item()
