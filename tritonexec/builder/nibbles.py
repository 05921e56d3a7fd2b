"""4-bit integers, which are stored two to a byte, the first in the low half."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.expr import Dim
from tritonexec.ir.symbolic.indices import product
from tritonexec.ir.types import INT4, SIGNED_4, dtype_name

if TYPE_CHECKING:
    from tritonexec.builder.core import Value


def limits(dtype: torch.dtype) -> tuple[int, int]:
    return (-8, 7) if dtype == SIGNED_4 else (0, 15)


def pack(tensor: torch.Tensor) -> torch.Tensor:
    values, (least, most) = tensor.view(INT4[tensor.dtype]).flatten(), limits(tensor.dtype)
    fits = bool(((values >= least) & (values <= most)).all())
    require(fits, f"{dtype_name(tensor.dtype)} holds only values from {least} to {most}")
    codes = torch.nn.functional.pad(values.view(torch.uint8) & 15, (0, len(values) % 2))
    return codes[::2] | codes[1::2] << 4


def unpack(packed: Value, dtype: torch.dtype, shape: Sequence[Dim]) -> Value:
    return wrapped(split_bytes(packed, 4).narrow(0, 0, product(shape)), dtype).reshape(tuple(shape))


def split_bytes(packed: Value, bits: int) -> Value:
    """The fields of each byte, the lowest first, along the last axis."""
    shifts = packed.builder.arange(8 // bits, dtype=torch.uint8) * bits
    return (packed.unsqueeze(-1) >> shifts & (1 << bits) - 1).flatten(-2)


def wrapped(x: Value, dtype: torch.dtype) -> Value:
    """The value of the low four bits of an integer."""
    low = x.to(INT4[dtype]) & 15
    return (low ^ 8) - 8 if dtype == SIGNED_4 else low
