"""Integer arithmetic, logic and bit fields."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from emulator.instructions.table import INTEGERS, executes
from emulator.numbers import TYPES, bits_of, join_pair, split_pair
from emulator.parser import PtxInstruction
from emulator.threads import UNWRITTEN_REGISTER, Threads

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


def _values(threads: Threads, instruction: PtxInstruction) -> list[np.ndarray]:
    return [threads.get(name, instruction.types[-1]) for name in instruction.operands[1:]]


@executes(" ".join(_FUNCTIONS), types=INTEGERS)
def _plain(threads: Threads, instruction: PtxInstruction) -> None:
    threads.set(instruction.operands[0], _FUNCTIONS[instruction.opcode](*_values(threads, instruction)))


@executes("add min max", types="[su]16x2")
def _packed(threads: Threads, instruction: PtxInstruction) -> None:
    (target, *names), dtype = instruction.operands, TYPES[instruction.types[0][:-2]]
    halves = zip(*(split_pair(threads.bits(name), dtype) for name in names))
    threads.set(target, join_pair(*(_FUNCTIONS[instruction.opcode](*each) for each in halves)))


@executes("add.cc sub.cc addc subc", "cc", INTEGERS)
def _add_with_carry(threads: Threads, instruction: PtxInstruction) -> None:
    _carry(threads, instruction, *_values(threads, instruction))


def _carry(threads: Threads, instruction: PtxInstruction, a: np.ndarray, b: np.ndarray) -> None:
    a, b = bits_of(a), bits_of(b)
    carry = threads.carry & instruction.opcode.endswith("c")
    if instruction.opcode.startswith("sub"):
        result, overflow = a - b - carry, (a < b) | (carry & (a == b))
    else:
        result = a + b + carry
        overflow = (result < a) | (carry & (result == a))
    if "cc" in instruction.modifiers:
        threads.carry = np.where(threads.active, overflow, threads.carry)
    threads.set(instruction.operands[0], result)


@executes("mul mad madc", "lo hi wide cc", INTEGERS)
def _multiply(threads: Threads, instruction: PtxInstruction) -> None:
    (target, *names), kind = instruction.operands, instruction.types[0]
    a, b = threads.get(names[0], kind), threads.get(names[1], kind)
    if "lo" in instruction.modifiers:
        product = a * b
    else:
        double = np.dtype(object if a.itemsize == 8 else f"{a.dtype.kind}{2 * a.itemsize}")
        product = a.astype(double) * b.astype(double)
        if "hi" in instruction.modifiers:
            product = (product >> 8 * a.itemsize).astype(a.dtype)
    if instruction.opcode == "mul":
        threads.set(target, product)
    else:
        _carry(threads, instruction, product, threads.get(names[2], f"b{8 * product.itemsize}"))


@executes("div rem", types=INTEGERS)
def _divide(threads: Threads, instruction: PtxInstruction) -> None:
    """Truncates. Dividing by zero gives an unspecified value, so here it gives a conspicuous one."""
    a, b = _values(threads, instruction)
    rest = np.fmod(a, b)
    result = rest if instruction.opcode == "rem" else (a - rest) // b
    threads.set(instruction.operands[0], np.where(b == 0, UNWRITTEN_REGISTER.astype(a.dtype), result))


@executes("dp4a")
def _dot_product(threads: Threads, instruction: PtxInstruction) -> None:
    target, *names, total = instruction.operands
    a, b = (
        np.ascontiguousarray(threads.get(name, "b32")).view(np.int8 if kind == "s32" else np.uint8)
        for name, kind in zip(names, instruction.types)
    )
    products = (a.astype(np.int32) * b).reshape(-1, 4)
    threads.set(target, products.sum(1, dtype=np.int32) + threads.get(total, "s32"))


@executes("shl shr")
def _shift(threads: Threads, instruction: PtxInstruction) -> None:
    """NumPy, like PTX, shifts all bits out when the amount is the width or more."""
    target, source, amount = instruction.operands
    x = threads.get(source, instruction.types[0])
    by = np.minimum(threads.get(amount, "u32"), 8 * x.itemsize).astype(x.dtype)
    threads.set(target, x << by if instruction.opcode == "shl" else x >> by)


@executes("shf", "l r wrap clamp")
def _funnel_shift(threads: Threads, instruction: PtxInstruction) -> None:
    low, high, amount = _values(threads, instruction)
    both = join_pair(low, high)
    amount = amount & 31 if "wrap" in instruction.modifiers else np.minimum(amount, 32)
    shifted = both << amount >> 32 if "l" in instruction.modifiers else both >> amount
    threads.set(instruction.operands[0], shifted.astype(np.uint32))


@executes("bfe bfi")
def _bit_field(threads: Threads, instruction: PtxInstruction) -> None:
    *values, start, length = _values(threads, instruction)
    x, start, length = values[0], bits_of(start) & 255, bits_of(length) & 255
    ones = ~(~np.zeros_like(length) << length)
    if instruction.opcode == "bfi":
        result = values[1] & ~(ones << start) | (x & ones) << start
    else:
        field = bits_of(x >> start.astype(x.dtype)) & ones
        is_negative = (x.dtype.kind == "i") & (field >> length - 1 == 1)
        result = np.where(is_negative, field | ~ones, field)
    threads.set(instruction.operands[0], result)


@executes("prmt")
def _permute_bytes(threads: Threads, instruction: PtxInstruction) -> None:
    """Each nibble of the selector picks one of eight bytes; its top bit asks for that byte's sign."""
    low, high, selector = _values(threads, instruction)
    both, result = join_pair(low, high), np.zeros_like(low)
    for place in range(4):
        nibble = selector >> 4 * place
        byte = (both >> (nibble & 7) * 8).astype(np.uint32) & 255
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    threads.set(instruction.operands[0], result)


@executes("lop3")
def _truth_table(threads: Threads, instruction: PtxInstruction) -> None:
    a, b, c, _ = _values(threads, instruction)
    rows = [row for row in range(8) if int(instruction.operands[-1], 0) >> row & 1]
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows]
    threads.set(instruction.operands[0], functools.reduce(np.bitwise_or, terms, np.zeros_like(a)))


@executes("clz popc brev")
def _count_bits(threads: Threads, instruction: PtxInstruction) -> None:
    (x,) = _values(threads, instruction)
    places = np.arange(8 * x.itemsize, dtype=x.dtype)
    digits = x[:, None] >> places[::-1] & 1  # From the most significant.
    if instruction.opcode == "brev":
        result = (digits << places).sum(1, dtype=x.dtype)
    else:
        result = (digits if instruction.opcode == "popc" else digits.cumsum(1) == 0).sum(1, dtype=np.uint32)
    threads.set(instruction.operands[0], result)
