"""How Triton spells types, numbers and casts."""

from __future__ import annotations

import torch

from tritonexec.ir.types import FLOAT8, HALVES, dtype_name

_FLOAT8_NAMES = dict(zip(FLOAT8, ("tl.float8e4nv", "tl.float8e5")))


def type_name(dtype: torch.dtype) -> str:
    dtype = torch.uint8 if dtype in FLOAT8 else dtype
    return "tl.int1" if dtype == torch.bool else f"tl.{dtype_name(dtype)}"


def number(spelling: str) -> str:
    return f'float("{spelling}")' if spelling in ("nan", "inf", "-inf") else spelling


def literal(spelling: str, dtype: torch.dtype, shape: str = "()") -> str:
    if dtype in FLOAT8:
        bits = torch.tensor(float(spelling), device="cpu").to(dtype).view(torch.uint8)
        return literal(str(int(bits)), torch.uint8, shape)
    if dtype in HALVES and (dtype == torch.bfloat16 or spelling == "-0.0"):  # Neither can be made directly.
        return f"{literal(spelling, torch.float32, shape)}.to({type_name(dtype)})"
    if spelling == "-0.0":  # `tl.full` drops the sign.
        return f"({literal('0.0', dtype, shape)} * -1.0)"
    return f"tl.full({shape}, {number(spelling)}, {type_name(dtype)})"


def is_plain(spelling: str, dtype: torch.dtype) -> bool:
    """Whether a bare Python number means the same beside a tensor of `dtype`."""
    if dtype == torch.float32:
        return spelling == "0.0" or 1e-30 < abs(float(spelling)) < 1e30
    return dtype in (torch.int32, torch.int64) and abs(int(spelling)) < 1 << 31


def as_number(text: str, dtype: torch.dtype) -> str:
    """A value as Triton must see it to compute with it. Kernels hold float8 as bytes until then."""
    return f"{text}.to({_FLOAT8_NAMES[dtype]}, bitcast=True)" if dtype in FLOAT8 else text


def cast(text: str, source: torch.dtype, target: torch.dtype) -> str:
    """As torch casts: through float32 to a half type, and through int32 to a narrow integer."""
    if source == target:
        return text
    text = as_number(text, source)
    if target == torch.bool:
        return f"({cast(text, source, torch.float32) if source in HALVES else text} != 0)"
    if target in HALVES and source not in (torch.float32, *HALVES):
        return cast(cast(text, source, torch.float32), torch.float32, target)
    if source.is_floating_point and not target.is_floating_point and target.itemsize < 4:
        text += ".to(tl.int32)"
    return f"{text}.to({type_name(target)})"
