"""The ops that run on tensor cores. A convolution is a `Matmul` on a view of sliding windows."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from tritonexec.ir.graph import Op
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.types import FLOATS, TensorType, compute_dtype

ABSORBING = -1e30  # Adding a score to this leaves it unchanged, just as if it had replaced the score.


@dataclass(frozen=True)
class Matmul(Op):
    """`[..., M, K] @ [..., K, N]`, plus an optional bias of shape `[..., N]` and any dtype.

    The batch axes are equal. Half types accumulate in float32, and round once, to `dtype`.
    """

    dtype: torch.dtype
    tf32: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) in (2, 3), "matmul takes two operands and perhaps a bias")
        a, b, *bias = operands
        fits = a.rank == b.rank >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
        require(fits and a.dtype == b.dtype != torch.bool, f"cannot multiply {a} by {b}")
        for each in bias:
            require(each.shape == (*b.shape[:-2], b.shape[-1]), f"{each} is no bias for {b}")
        return TensorType((*a.shape[:-1], b.shape[-1]), self.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        a, b, *bias = (x.to(compute_dtype(operands[0].dtype)) for x in operands)
        return (a @ b + bias[0].unsqueeze(-2) if bias else a @ b).to(self.dtype)


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(q @ k.mT * scale + bias) @ v`, on `[..., L, D]`, `[..., S, D]` and `[..., S, E]`.

    The batch axes are equal; grouped-query heads are views. The optional bias is a float `[..., L, S]`,
    and a boolean mask is a bias of 0 and -inf. With `causal`, query i sees keys 0 to i. A row that sees
    no key gives zeros if `safe`, as torch's fused attention does, and else NaN, as a plain softmax does.
    With `fills`, a bias of `ABSORBING` or less replaces the score, even a NaN, as `masked_fill` does.
    With a `cap`, the scaled product becomes `tanh(product) * cap` before the bias is added.

    With `part="logsumexp"` the result is each row's `[..., L]` normaliser, and with `part="partial"` it is
    the unrounded result. Together they let runs over separate ranges of keys be merged.
    """

    scale: float
    causal: bool = False
    safe: bool = True
    tf32: bool = False
    part: str = "whole"
    fills: bool = False
    cap: float | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        require(len(operands) in (3, 4), "attention takes q, k, v and perhaps a bias")
        require(self.part in ("whole", "partial", "logsumexp"), f"attention has no part {self.part!r}")
        q, k, v, *bias = operands
        fits = q.rank == k.rank == v.rank >= 2 and q.dtype == k.dtype == v.dtype and q.dtype in FLOATS
        fits = fits and k.shape == (*q.shape[:-2], v.shape[-2], q.shape[-1]) and v.shape[:-1] == k.shape[:-1]
        require(fits, f"q {q}, k {k} and v {v} do not fit")
        for each in bias:
            fits = each.shape == (*q.shape[:-1], k.shape[-2]) and each.dtype in FLOATS
            require(fits, f"{each} is no mask for q {q} and k {k}")
        shape = q.shape[:-1] if self.part == "logsumexp" else (*q.shape[:-1], v.shape[-1])
        return TensorType(shape, q.dtype if self.part == "whole" else compute_dtype(q.dtype))

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        q, k, v, *bias = (x.to(compute_dtype(operands[0].dtype)) for x in operands)
        scores = q @ k.mT * self.scale
        scores = (scores if self.cap is None else scores.tanh() * self.cap) + (bias[0] if bias else 0)
        if self.fills and bias:
            scores = bias[0].where(bias[0] <= ABSORBING, scores)
        if self.causal:
            scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
        if self.part == "logsumexp":
            return scores.logsumexp(-1)
        weights = scores.softmax(-1)
        if self.safe:
            weights = weights.masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0)
        return (weights @ v).to(operands[0].dtype if self.part == "whole" else v.dtype)
