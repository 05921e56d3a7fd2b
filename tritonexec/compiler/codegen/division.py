"""Divides float32 values by a divisor that many of them share, with two multiplications in place of each.

The reciprocal is split into a high and a low float, which together have about 46 bits. So a quotient that a
float can hold comes out exact, and all but about one in a million others are correctly rounded. The two parts
have one sign, which keeps infinities and the sign of zero.
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from tritonexec.compiler.codegen.terms import Term, name

MIN_SHARERS = 8
_SAFE_MAGNITUDE = 2.0**64  # Up to here and down to its inverse, both parts are normal floats.


def by_constant(dividend: Term, divisor: float) -> Term | None:
    """The quotient in Triton, or None for a divisor that needs a real division."""
    if not 1 / _SAFE_MAGNITUDE <= abs(divisor) <= _SAFE_MAGNITUDE:
        return None
    exact = 1 / Fraction(float(np.float32(divisor)))
    mantissa, exponent = math.frexp(exact)
    high = math.ldexp(math.trunc(math.ldexp(mantissa, 24)), exponent - 24)
    if high == exact:
        return dividend * high
    return name("tx_times_reciprocal")(dividend, high, float(np.float32(exact - Fraction(high))))
