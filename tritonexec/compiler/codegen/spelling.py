"""How Triton spells types, numbers and casts."""

from __future__ import annotations

import torch

from tritonexec.ir.types import HALVES, dtype_name


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{dtype_name(dtype)}"


def number(spelling: str) -> str:
    return f'float("{spelling}")' if spelling in ("nan", "inf", "-inf") else spelling


def literal(spelling: str, dtype: torch.dtype, shape: str = "()") -> str:
    if dtype in HALVES:
        return f"{literal(spelling, torch.float32, shape)}.to({type_name(dtype)})"
    if spelling == "-0.0":  # `tl.full` drops the sign.
        return f"({literal('0.0', dtype, shape)} * -1.0)"
    return f"tl.full({shape}, {number(spelling)}, {type_name(dtype)})"


def is_plain(spelling: str, dtype: torch.dtype) -> bool:
    """Whether a bare Python number means the same beside a tensor of `dtype`."""
    if dtype == torch.float32:
        return spelling == "0.0" or 1e-30 < abs(float(spelling)) < 1e30
    return dtype in (torch.int32, torch.int64) and abs(int(spelling)) < 1 << 31


def cast(text: str, source: torch.dtype, target: torch.dtype) -> str:
    """Casts as torch does: by way of float32 to and from half types, and of a wide integer to narrow ones."""
    if source == target:
        return text
    if target == torch.bool:
        return f"({cast(text, source, torch.float32) if source in HALVES else text} != 0)"
    if (source in HALVES or target in HALVES) and torch.float32 not in (source, target):
        return cast(cast(text, source, torch.float32), torch.float32, target)
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        text += ".to(tl.int32)"
    return f"{text}.to({type_name(target)})"
