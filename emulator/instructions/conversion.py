"""Moves between registers, and conversions between types."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from emulator.instructions.table import executes
from emulator.numbers import TF32_BITS, TYPES, bits_of, flush_to_zero, join_pair, round_to, split_pair
from emulator.parser import PtxInstruction
from emulator.threads import GENERIC_BASES, Threads

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@executes("mov")
def _move(threads: Threads, instruction: PtxInstruction) -> None:
    (target, source), kind = instruction.operands, instruction.types[0]
    if isinstance(source, tuple):
        parts = threads.get_vector(source, f"b{8 * TYPES[kind].itemsize // len(source)}")
        threads.set_vector(target, parts.view(TYPES[kind])[threads.active])
    elif isinstance(target, tuple):
        whole = threads.get_vector(source, kind)
        threads.set_vector(target, whole.view(f"u{whole.itemsize // len(target)}")[threads.active])
    else:
        threads.set(target, threads.get(source, kind))


@executes("selp")
def _select(threads: Threads, instruction: PtxInstruction) -> None:
    target, *choices, condition = instruction.operands
    a, b = (bits_of(threads.get(each, instruction.types[0])) for each in choices)
    threads.set(target, np.where(threads.get(condition, "pred"), a, b))


@executes("cvta", "to")
def _convert_address(threads: Threads, instruction: PtxInstruction) -> None:
    base, address = GENERIC_BASES.get(instruction.space or "", 0), threads.get(instruction.operands[1], "u64")
    threads.set(instruction.operands[0], address - base if "to" in instruction.modifiers else address + base)


@executes("cvt", "r[nzmp]i? rna ftz sat satfinite relu")
def _convert(threads: Threads, instruction: PtxInstruction) -> None:
    (to, kind), (target, *names), modifiers = instruction.types, instruction.operands, instruction.modifiers
    if not to.endswith("x2"):
        return threads.set_extended(target, _converted(threads.get(names[0], kind), to, modifiers))
    if kind.endswith("x2"):
        low, high = split_pair(threads.bits(names[0]), TYPES[kind[:-2]])
    else:
        high, low = (threads.get(name, kind) for name in names)
    threads.set(target, join_pair(_converted(low, to[:-2], modifiers), _converted(high, to[:-2], modifiers)))


def _converted(x: np.ndarray, to: str, modifiers: Sequence[str]) -> np.ndarray:
    dtype = TYPES[to]
    if x.dtype.kind in "iu":
        if dtype.kind not in "iu":
            return round_to(x.astype(np.longdouble), dtype, modifiers)
        return _saturated(x.astype(np.longdouble), dtype) if "sat" in modifiers else x.astype(dtype)
    if to == "tf32":  # To the nearest, with ties away from zero.
        return np.where(np.isfinite(x), bits_of(x) + 0x1000 & TF32_BITS, bits_of(x))
    x = (flush_to_zero(x) if "ftz" in modifiers else x).astype(np.float64)
    for modifier in _TO_WHOLE.keys() & modifiers:
        x = _TO_WHOLE[modifier](x)
    if dtype.kind in "iu":
        for_nan = np.array(1 << 63 if dtype.itemsize == 8 else 0, np.uint64).astype(dtype)
        return np.where(np.isnan(x), for_nan, _saturated(x.astype(np.longdouble), dtype))
    if "satfinite" in modifiers:
        x = x.clip(-float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).max))
    if "sat" in modifiers:
        x = np.nan_to_num(x).clip(0, 1) + 0.0  # Never -0.0.
    return round_to(np.maximum(x, 0) if "relu" in modifiers else x, dtype, modifiers)


def _saturated(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return x.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
