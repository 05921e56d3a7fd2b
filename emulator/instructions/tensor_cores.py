"""Matrix products, and the moves of their fragments. The layouts are those of the PTX manual.

A warp holds a matrix in tiles of 8 rows. Four neighbouring lanes share a row, each with one register of it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from emulator.fault import Fault
from emulator.instructions.table import Scope, executes, ignore
from emulator.instructions.tma import swizzle
from emulator.numbers import TF32_BITS, TYPES
from emulator.parser import PtxInstruction
from emulator.threads import WARP_SIZE, Threads

_SWIZZLE_BYTES = (16, 128, 64, 32)  # By a descriptor's top two bits. 16 is no swizzle.
_DEPTH_BYTES = 32  # One `wgmma` sums over this much of each row.

executes("wgmma.fence wgmma.commit_group wgmma.wait_group", "sync aligned", scope=Scope.WARPGROUP)(ignore)


@executes("ldmatrix", "sync aligned m8n8 x[124] trans", "b16", Scope.WARP)
def _load_matrices(threads: Threads, instruction: PtxInstruction) -> None:
    targets, address = instruction.operands
    who = threads.numbers[threads.active & (threads.lane < 8 * len(targets))]  # Each points at one row.
    rows = threads.load(*threads.resolve(address, "shared", who), 16, who)
    words = _transposed_if_asked(rows, instruction).view(np.uint32).reshape(-1, len(targets), WARP_SIZE)
    threads.set_vector(targets, words.swapaxes(1, 2).reshape(-1, len(targets)))


@executes("stmatrix", "sync aligned m8n8 x[124] trans", "b16", Scope.WARP)
def _store_matrices(threads: Threads, instruction: PtxInstruction) -> None:
    address, sources = instruction.operands
    who = threads.numbers[threads.active & (threads.lane < 8 * len(sources))]
    words = threads.get_vector(sources, "b32")[threads.active].reshape(-1, WARP_SIZE, len(sources))
    rows = _transposed_if_asked(np.ascontiguousarray(words.swapaxes(1, 2)), instruction).view(np.uint8)
    threads.store(*threads.resolve(address, "shared", who), rows.reshape(-1, 16), who)


def _transposed_if_asked(data: np.ndarray, instruction: PtxInstruction) -> np.ndarray:
    tiles = data.view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(tiles.swapaxes(1, 2)) if "trans" in instruction.modifiers else tiles


@executes("mma", r"sync aligned m(8|16)n8k\d+ row col satfinite", scope=Scope.WARP)
def _multiply_in_warp(threads: Threads, instruction: PtxInstruction) -> None:
    (kind, a_kind, b_kind, _), (targets, a, b, totals) = instruction.types, instruction.operands
    row_tiles = 2 if any(each.startswith("m16") for each in instruction.modifiers) else 1
    left, right = _from_registers(threads, a, a_kind, row_tiles), _from_registers(threads, b, b_kind, 1)
    _accumulate(threads, targets, totals, kind, left @ right.swapaxes(1, 2), np.ones(threads.count, bool))


@executes("wgmma.mma_async", r"sync aligned m64n\d+k\d+ satfinite", scope=Scope.WARPGROUP)
def _multiply_in_warpgroup(threads: Threads, instruction: PtxInstruction) -> None:
    (kind, a_kind, b_kind), (totals, a, b, adds, *flags) = instruction.types, instruction.operands
    if any(sign != "1" for sign in flags[:2]):
        raise Fault("an unknown instruction: a product that negates an operand")
    a_transposed, b_transposed = (flag == "1" for flag in ["0", "0", *flags[2:]][-2:])
    columns = int(
        next(each for each in instruction.modifiers if each.startswith("m64"))[4:].partition("k")[0]
    )
    if isinstance(a, tuple):
        left = _from_registers(threads, a, a_kind, 2).reshape(threads.count // Scope.WARPGROUP.value, 64, -1)
    else:
        left = _from_shared(threads, a, a_kind, 64, a_transposed)
    product = left @ _from_shared(threads, b, b_kind, columns, b_transposed).swapaxes(1, 2)
    _accumulate(threads, totals, totals, kind, product.reshape(-1, 16, columns), threads.get(adds, "pred"))


def _widened(bits: np.ndarray, kind: str) -> np.ndarray:
    return (bits & TF32_BITS if kind == "tf32" else bits).view(TYPES[kind]).astype(np.float64)


def _from_registers(threads: Threads, names: Sequence[str], kind: str, row_tiles: int) -> np.ndarray:
    """`[warp, row, k]`. The registers go down the tiles of rows first, and then along k."""
    values = _widened(threads.get_vector(names, "b64" if kind == "f64" else "b32"), kind)
    warps = threads.count // WARP_SIZE
    tiles = values.reshape(warps, 8, 4, len(names) // row_tiles, row_tiles, -1)
    return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(warps, 8 * row_tiles, -1)


def _from_shared(threads: Threads, name: str, kind: str, rows: int, transposed: bool) -> np.ndarray:
    """`[warpgroup, row, k]`, from where a matrix descriptor says."""
    leaders, size = slice(None, None, Scope.WARPGROUP.value), TYPES[kind].itemsize
    active = threads.active[leaders]
    descriptor = threads.get(name, "s64")[leaders, None, None]
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = _SWIZZLE_BYTES[int(descriptor[active].flat[0]) >> 62 & 3]
    row, k = np.arange(rows)[:, None], np.arange(_DEPTH_BYTES // size)
    if transposed:
        across, along = (stride, leading) if span == 16 else (leading, stride)
        addresses = start + row * size % span + row * size // span * across + k % 8 * span + k // 8 * along
    else:
        within_row = k * size % 16 + k * size // 16 * leading if span == 16 else k * size
        addresses = start + row % 8 * span + row // 8 * stride + within_row
    addresses = swizzle(addresses, span) * active[:, None, None]
    if addresses.max() >= threads.shared.shape[1]:
        raise Fault("an access outside shared memory")
    elements = threads.shared.view(f"u{size}")
    return _widened(elements[threads.program[leaders, None, None], addresses // size], kind)


def _accumulate(
    threads: Threads,
    targets: Sequence[str],
    sources: Sequence[str],
    kind: str,
    product: np.ndarray,
    adds: np.ndarray,
) -> None:
    """`product` is `[warp, row, column]`. A lane has two neighbouring columns of each 8 x 8 tile."""
    warps, rows, columns = product.shape
    tiles = product.reshape(warps, rows // 8, 8, columns // 8, 4, 2)
    register = "b64" if kind == "f64" else "b32"  # A register holds two float16 totals.
    before = threads.get_vector(sources, register).view(TYPES[kind])
    totals = tiles.transpose(0, 2, 4, 3, 1, 5).reshape(threads.count, -1) + np.where(adds[:, None], before, 0)
    totals = totals.astype(np.int64) if kind == "s32" else totals
    threads.set_vector(targets, totals.astype(TYPES[kind]).view(TYPES[register])[threads.active])
