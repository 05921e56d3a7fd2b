"""Small Triton functions that a kernel's source includes when it calls them."""

from __future__ import annotations

import re

_SOURCE = """
def tx_divide(a, b):
    if a.dtype == tl.float32:  # Triton's `/` is approximate there.
        a, b = tl.broadcast(a, b)
        return tl.div_rn(a, b)
    else:
        return a / b

def tx_integer_power(base, exponent):
    base, exponent = tl.broadcast(base, exponent)
    result, square = base * 0 + 1, base
    for bit in range(exponent.dtype.primitive_bitwidth):
        result = tl.where((exponent >> tl.cast(bit, exponent.dtype)) & 1 != 0, result * square, result)
        square *= square
    return tl.where((exponent < 0) & (tl.abs(base) != 1), base * 0, result)

def tx_gcd(a, b):
    a, b = tl.broadcast(tl.abs(a), tl.abs(b))
    for _ in range(a.dtype.primitive_bitwidth * 3 // 2):  # Euclid's worst case, on Fibonacci numbers.
        a, b = tl.where(b != 0, b, a), a % tl.where(b != 0, b, b + 1)
    return a

def tx_shift_left(x, bits):
    return tl.where((bits >= 0) & (bits < x.dtype.primitive_bitwidth), x << bits, x * 0)

def tx_shift_right(x, bits):
    last: tl.constexpr = x.dtype.primitive_bitwidth - 1
    return tl.where((bits >= 0) & (bits <= last), x >> bits, x >> last >> 1)

def tx_hide_ramp(x):
    # Gives x. Where Triton sees that integers are consecutive, it divides them as if none were negative.
    return tl.where(x < 0, -tl.abs(x), tl.abs(x))

def tx_max(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)

def tx_min(a, b):
    return tl.minimum(a, b, tl.PropagateNan.ALL)

def tx_prod(a, b):
    return a * b

def tx_prefetch(pointers):
    asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
    tl.inline_asm_elementwise(asm, "=r,l", [pointers], tl.int32, is_pure=False, pack=1)
"""

_NAME = re.compile(r"\btx_\w+")
_HELPERS = {_NAME.findall(text)[0]: text.strip() for text in _SOURCE.split("\n\n")}


def helpers_for(body: str) -> list[str]:
    return [f"@triton.jit\n{_HELPERS[name]}" for name in dict.fromkeys(_NAME.findall(body))]
