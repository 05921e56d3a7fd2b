"""PTX's scalar types as NumPy's, and its ways of rounding."""

from __future__ import annotations

from collections.abc import Container

import ml_dtypes
import numpy as np

TYPES: dict[str, np.dtype] = {
    **{f"{kind}{bits}": np.dtype(f"uint{bits}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "tf32": np.dtype(np.float32),
    "pred": np.dtype(bool),
}
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}  # By size in bytes.
TF32_BITS = np.uint32(0xFFFFE000)  # Those of a float32 that tensor cores read.


def bits_of(values: np.ndarray) -> np.ndarray:
    return values.view(UNSIGNED[values.itemsize])


def from_bits(bits: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Reads the low bits of unsigned integers as `dtype`."""
    return (bits if bits.itemsize == dtype.itemsize else bits.astype(UNSIGNED[dtype.itemsize])).view(dtype)


def split_pair(bits: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The low and the high value of a packed type, such as `f16x2`."""
    return from_bits(bits, dtype), from_bits(bits >> 8 * dtype.itemsize, dtype)


def join_pair(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    double = UNSIGNED[2 * low.itemsize]
    return bits_of(low).astype(double) | bits_of(high).astype(double) << 8 * low.itemsize


def flush_to_zero(x: np.ndarray) -> np.ndarray:
    """What `.ftz` does to a float32 denormal."""
    return np.where(np.abs(x) < 2.0**-126, x * 0, x) if x.dtype == np.float32 else x


def round_to(exact: np.ndarray, dtype: np.dtype, modifiers: Container[str]) -> np.ndarray:
    """To the nearest, unless a modifier says toward zero (`rz`), minus (`rm`) or plus infinity (`rp`)."""
    is_numpys = dtype.type in (np.float16, np.float32, np.float64)
    nearest = (exact if is_numpys else _round_to_odd(exact)).astype(dtype)
    if not ("rz" in modifiers or "rm" in modifiers or "rp" in modifiers):
        return nearest
    back = nearest.astype(np.float64).astype(exact.dtype)
    if "rz" in modifiers:
        overshot, toward = np.abs(back) > np.abs(exact), 0.0
    else:
        overshot, toward = (back > exact, -np.inf) if "rm" in modifiers else (back < exact, np.inf)
    return np.where(overshot, np.nextafter(nearest, np.array(toward, dtype)), nearest)


def _round_to_odd(exact: np.ndarray) -> np.ndarray:
    """A float32 that rounds to a narrower type as `exact` does. `ml_dtypes` converts by way of float32."""
    truncated = round_to(exact, TYPES["f32"], ["rz"])
    return (bits_of(truncated) | (np.isfinite(exact) & (truncated != exact))).view(np.float32)


def fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """On long doubles. Dekker's split makes the product four exact parts, which survive a cancellation."""

    def split(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scaled = x * np.longdouble(2**32 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low) = split(a), split(b)
    total = a_high * b_high + c + (a_high * b_low + a_low * b_high) + a_low * b_low
    return np.where(np.isfinite(total) & (total != 0), total, a * b + c)
