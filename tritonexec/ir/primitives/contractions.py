"""The ops that run on tensor cores. A convolution is a `Matmul` on a view of sliding windows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from tritonexec.ir.graph import Op
from tritonexec.ir.primitives.checks import require, require_arithmetic
from tritonexec.ir.types import FLOATS, TensorType, accumulator_dtype, compute_dtype

ABSORBING = -1e30  # Adding a score to this leaves it unchanged, just as if it had replaced the score.
ROW_PARTS = ("max", "sum")


def weightless_bias(dtype: torch.dtype) -> float:
    """The highest bias of this type that no real score makes up for. Float32 has steps of 64 at 1e9."""
    return max(-1e9, torch.finfo(dtype).min)


@dataclass(frozen=True)
class Matmul(Op):
    """`[..., M, K] @ [..., K, N]`, plus an optional bias of shape `[..., N]` and any dtype.

    The batch axes are equal. Narrow floats accumulate in float32 and int8 in int32, and are cast once.
    """

    dtype: torch.dtype
    tf32: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) in (2, 3), "matmul takes two operands and an optional bias")
        a, b, *bias = operands
        fits = a.rank == b.rank >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
        require(fits and a.dtype == b.dtype != torch.bool, f"cannot multiply {a} by {b}")
        for each in bias:
            require(each.shape == (*b.shape[:-2], b.shape[-1]), f"the bias {each} does not fit {b}")
        require_arithmetic(result := TensorType((*a.shape[:-1], b.shape[-1]), self.dtype), *bias)
        return result

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        a, b, *bias = (x.to(accumulator_dtype(operands[0].dtype)) for x in operands)
        return (a @ b + bias[0].unsqueeze(-2) if bias else a @ b).to(self.dtype)


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(q @ k.mT * scale + bias) @ v`, on `[..., L, D]`, `[..., S, D]` and `[..., S, E]`.

    The batch axes are equal; grouped-query heads are views. The optional bias is a float `[..., L, S]`,
    and a boolean mask is a bias of 0 and -inf.

    Attributes:
        causal: Query i sees keys 0 to i. The others get `hidden_score`.
        safe: A row of scores that are all -inf gives zeros, as in torch's fused attention, and not NaN.
        clears_nan: So does any row whose softmax is NaN, as in the guard that ONNX exporters write.
        fills: A bias of `fill` or less replaces the score, even a NaN, as `masked_fill` does.
        cap: The scaled product becomes `tanh(product) * cap` before the bias is added.
        part: "whole" is the result, and "partial" the same before it is rounded to the operands' dtype.
            "max" is each row's largest score and "sum" its sum of `exp(score - max)`, both `[..., L]`.
            With those two, the results for separate ranges of keys can be merged. The last batch axis
            then runs over those ranges.
    """

    scale: float
    causal: bool = False
    safe: bool = True
    tf32: bool = False
    part: str = "whole"
    fills: bool = False
    cap: float | None = None
    fill: float = ABSORBING
    clears_nan: bool = False

    @property
    def hidden_score(self) -> float:
        """A milder fill than `ABSORBING` can outweigh the visible keys, so it must stay what it is."""
        return self.fill if self.fill > ABSORBING else -math.inf

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) in (3, 4), "attention takes q, k, v and an optional bias")
        require(self.part in ("whole", "partial", *ROW_PARTS), f"attention has no part {self.part!r}")
        q, k, v, *bias = operands
        fits = q.rank == k.rank == v.rank >= 2 and q.dtype == k.dtype == v.dtype and q.dtype in FLOATS
        fits = fits and k.shape == (*q.shape[:-2], v.shape[-2], q.shape[-1]) and v.shape[:-1] == k.shape[:-1]
        require(fits, f"q {q}, k {k} and v {v} do not fit")
        for each in bias:
            fits = each.shape == (*q.shape[:-1], k.shape[-2]) and each.dtype in FLOATS
            require(fits, f"the mask {each} does not fit q {q} and k {k}")
        shape = q.shape[:-1] if self.part in ROW_PARTS else (*q.shape[:-1], v.shape[-1])
        return TensorType(shape, q.dtype if self.part == "whole" else compute_dtype(q.dtype))

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        q, k, v, *bias = (x.to(compute_dtype(operands[0].dtype)) for x in operands)
        scores = q @ k.mT * self.scale
        scores = (scores if self.cap is None else scores.tanh() * self.cap) + (bias[0] if bias else 0)
        if self.fills and bias:
            scores = bias[0].where(bias[0] <= self.fill, scores)
        if self.causal:
            scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), self.hidden_score)
        if self.part in ROW_PARTS:
            row_max = scores.amax(-1)
            shift = row_max.masked_fill(row_max == -math.inf, 0).unsqueeze(-1)
            return row_max if self.part == "max" else (scores - shift).exp().sum(-1)
        weights = scores.softmax(-1)
        if self.safe:
            weights = weights.masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
        if self.clears_nan:
            weights = weights.nan_to_num(0)
        return (weights @ v).to(operands[0].dtype if self.part == "whole" else v.dtype)
