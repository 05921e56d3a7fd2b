"""Philox4x32-10, a counter-based generator of random bits."""

from __future__ import annotations

import torch

STREAM = "tritonexec.random"  # The state that holds an executor's seed, and then its count of runs.

_WORD = 0xFFFFFFFF


def philox(key: torch.Tensor, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
    """The first 64 random bits, for a key of 64 bits and a counter of 128."""
    k0, k1, c0, c1, c2, c3 = (half & _WORD for x in (key, low, high) for half in (x, x >> 32))
    for _ in range(10):
        a, b = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (b >> 32 ^ c1 ^ k0) & _WORD, b & _WORD, (a >> 32 ^ c3 ^ k1) & _WORD, a & _WORD
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0 | c1 << 32
