"""Floating-point arithmetic, and comparisons of every type."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from emulator.instructions.table import FLOATS, executes
from emulator.numbers import (
    TYPES,
    bits_of,
    flush_to_zero,
    fused_multiply_add,
    join_pair,
    round_to,
    split_pair,
)
from emulator.parser import PtxInstruction
from emulator.threads import Threads

Operation = Callable[[PtxInstruction, Sequence[np.ndarray]], np.ndarray]

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: fused_multiply_add(a, b, c) if a.dtype == np.longdouble else a * b + c,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_UNSIGNED_TESTS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def _operands(
    threads: Threads, instruction: PtxInstruction, names: Sequence[str]
) -> list[Sequence[np.ndarray]]:
    """One set of operands, or for a packed type the low and the high set."""
    kind = instruction.types[-1]
    if kind.endswith("x2"):
        sets = [*zip(*(split_pair(threads.bits(name), TYPES[kind[:-2]]) for name in names))]
    else:
        sets = [tuple(threads.get(name, kind) for name in names)]
    return [[*map(flush_to_zero, each)] if "ftz" in instruction.modifiers else each for each in sets]


def _elementwise(opcodes: str, modifiers: str) -> Callable[[Operation], Operation]:
    def add(operation: Operation) -> Operation:
        @executes(opcodes, modifiers, FLOATS)
        def execute(threads: Threads, instruction: PtxInstruction) -> None:
            target, *names = instruction.operands
            results = [operation(instruction, each) for each in _operands(threads, instruction, names)]
            threads.set(target, join_pair(*results) if len(results) == 2 else results[0])

        return operation

    return add


@_elementwise(" ".join(_FUNCTIONS), "r[nzmp] ftz sat relu approx full")
def _arithmetic(instruction: PtxInstruction, values: Sequence[np.ndarray]) -> np.ndarray:
    """Computes in a type so wide that only the last rounding shows."""
    dtype, modifiers = values[0].dtype, instruction.modifiers
    wide = [x.astype(np.float64) for x in values]
    if not {"rz", "rm", "rp"}.isdisjoint(modifiers) or (dtype == np.float64 and instruction.opcode == "fma"):
        wide = [x.astype(np.longdouble) for x in wide]
    if instruction.opcode == "div" and "approx" in modifiers:  # A reciprocal that would be denormal is zero.
        wide[1] = np.where(np.abs(wide[1]) > 2.0**126, wide[1] * np.inf, wide[1])
    exact = _FUNCTIONS[instruction.opcode](*wide)
    if "sat" in modifiers:
        exact = np.nan_to_num(exact).clip(0, 1) + 0.0  # Never -0.0.
    if "relu" in modifiers:
        exact = np.maximum(exact, 0)
    result = round_to(exact, dtype, modifiers)
    return flush_to_zero(result) if "ftz" in modifiers else result


@executes("add sub fma", "r[nzmp] sat", r"f32\.b?f16")
def _mixed_precision(threads: Threads, instruction: PtxInstruction) -> None:
    """From sm_100 on. The last operand and the result are float32, and the others have 16 bits."""
    (target, *narrow, last), (wide, kind) = instruction.operands, instruction.types
    values = [*(threads.get(name, kind).astype(TYPES[wide]) for name in narrow), threads.get(last, wide)]
    threads.set(target, _arithmetic(instruction, values))


@_elementwise("neg abs copysign", "ftz")
def _change_sign(instruction: PtxInstruction, values: Sequence[np.ndarray]) -> np.ndarray:
    x = bits_of(values[-1])
    sign = x.dtype.type(1 << 8 * x.itemsize - 1)
    if instruction.opcode == "neg":
        return x ^ sign
    return x & ~sign if instruction.opcode == "abs" else x & ~sign | bits_of(values[0]) & sign


@_elementwise("min max", "ftz NaN")
def _extreme(instruction: PtxInstruction, values: Sequence[np.ndarray]) -> np.ndarray:
    """Of two operands, or from sm_100 on of three."""
    is_min, keeps_nan = instruction.opcode == "min", "NaN" in instruction.modifiers
    choose = (np.minimum if keeps_nan else np.fmin) if is_min else (np.maximum if keeps_nan else np.fmax)
    a, *others = values
    for b in others:
        # PTX puts -0.0 below 0.0, which NumPy does not promise.
        of_zeros = bits_of(a) | bits_of(b) if is_min else bits_of(a) & bits_of(b)
        a = np.where((a == 0) & (b == 0), of_zeros, bits_of(choose(a, b))).view(a.dtype)
    return a


@executes("setp", "(eq|ne|lt|le|gt|ge)u? lo ls hi hs num nan ftz")
def _compare(threads: Threads, instruction: PtxInstruction) -> None:
    test, (targets, *names) = instruction.modifiers[0], instruction.operands
    results = []
    for a, b in _operands(threads, instruction, names):
        unordered = (a != a) | (b != b)
        if test in ("nan", "num"):
            results.append(unordered == (test == "nan"))
        else:
            holds = getattr(operator, _UNSIGNED_TESTS.get(test, test[:2]))(a, b)
            results.append(holds | unordered if test.endswith("u") else holds & ~unordered)
    for target, result in zip(targets.split("|"), [*results, ~results[0]]):
        threads.set(target.strip(), result)


@executes("testp", "finite infinite notanumber")
def _classify(threads: Threads, instruction: PtxInstruction) -> None:
    test = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}[instruction.modifiers[0]]
    threads.set(instruction.operands[0], test(threads.get(instruction.operands[1], instruction.types[0])))
