"""Reinterpreting bits."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from tritonexec.ir.graph import Op
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.types import TensorType, dtype_name


@dataclass(frozen=True)
class Bitcast(Op):
    """The same bits as another dtype of the same width. Neither is bool."""

    dtype: torch.dtype

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        fits = x.dtype.itemsize == self.dtype.itemsize and torch.bool not in (x.dtype, self.dtype)
        require(fits, f"cannot read the bits of {x} as {dtype_name(self.dtype)}")
        return TensorType(x.shape, self.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0].view(self.dtype)
