"""A quantised weight as one node. Only the passes know this op: the last of them spells it out."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from tritonexec.ir.graph import Op
from tritonexec.ir.types import TensorType


@dataclass(frozen=True)
class Quantised(Op):
    """`(codes - zero) * scale`, on three constants. The codes have the shape `[..., N, K]`.

    The zero and the scale are float32, with one element for each group of neighbours along K.
    """

    dtype: torch.dtype
    bits: int  # Codes of 4 bits are int8 from 0 to 15. Those of 8 are int8 or float8.

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].shape, self.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        codes, zero, scale = operands
        groups = codes.float().unflatten(-1, (scale.shape[-1], -1))
        return ((groups - zero[..., None]) * scale[..., None]).flatten(-2).to(self.dtype)
