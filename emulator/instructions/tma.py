"""The tensor memory accelerator: tensor maps, the copies of tiles that they describe, and mbarriers."""

from __future__ import annotations

import numpy as np

from emulator.fault import Fault
from emulator.instructions.table import Scope, executes, ignore
from emulator.parser import Address, PtxInstruction
from emulator.threads import Mbarrier, Threads

MAP_BYTES = 128
# The hardware's layout is not public, and a kernel can only set whole fields, so any layout will do.
_TENSOR_MAP = np.dtype(
    [
        ("global_address", "i8", (1,)),
        ("global_stride", "i8", (5,)),
        ("global_dim", "i4", (5,)),
        ("box_dim", "i4", (5,)),
        ("element_stride", "u1", (5,)),
        *(
            (name, "u1", (1,))
            for name in ("rank", "elemtype", "swizzle_mode", "interleave_layout", "fill_mode")
        ),
    ]
)
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4)  # By `elemtype`.

executes("cp.async.bulk.commit_group cp.async.bulk.wait_group", "read")(ignore)
executes("mbarrier.inval")(ignore)


def swizzle(addresses: np.ndarray, span: int) -> np.ndarray:
    """Shuffles the 16-byte units within each `span` bytes by the number of their 128-byte row."""
    return addresses ^ (addresses >> 7 & span // 16 - 1) << 4


@executes("tensormap.replace", f"tile b1024 {' '.join(_TENSOR_MAP.names or ())}")
def _set_field(threads: Threads, instruction: PtxInstruction) -> None:
    (address, *axis, source), who = instruction.operands, threads.active_threads
    space, addresses = threads.resolve(address, instruction.space, who)
    rows = threads.load(space, addresses, MAP_BYTES, who)
    field = rows[:, : _TENSOR_MAP.itemsize].view(_TENSOR_MAP)[instruction.modifiers[2]]
    field[:, 0, int(axis[0], 0) if axis else 0] = threads.get(source, instruction.types[-1])[who]
    threads.store(space, addresses, rows, who)


@executes("tensormap.cp_fenceproxy", "tensormap::generic release gpu sync aligned", scope=Scope.WARP)
def _publish(threads: Threads, instruction: PtxInstruction) -> None:
    (target, source, _), who = instruction.operands, threads.numbers[threads.active & (threads.lane == 0)]
    rows = threads.load(*threads.resolve(source, "shared", who), MAP_BYTES, who)
    threads.store(*threads.resolve(target, "global", who), rows, who)


@executes("cp.async.bulk.tensor", "[1-5]d mbarrier::complete_tx::bytes bulk_group")
def _copy_tile(threads: Threads, instruction: PtxInstruction) -> None:
    """Elements outside the tensor are loaded as zeros, and are not stored."""
    is_load = instruction.space == "shared"
    tile, tensor = instruction.operands[:2] if is_load else instruction.operands[1::-1]
    who = threads.active_threads
    maps = threads.load(*threads.resolve(tensor, "global", who), MAP_BYTES, who)
    corners = threads.get_vector(tensor.coordinates, "s32")[who]
    for thread, row, corner, start in zip(who, maps, corners, threads.resolve(tile, "shared", who)[1]):
        described = row[: _TENSOR_MAP.itemsize].view(_TENSOR_MAP)[0]
        size, addresses, inside = _elements(described, corner)
        in_shared = swizzle(start + size * np.arange(len(inside)), 16 << int(described["swizzle_mode"][0]))
        by = np.full(len(inside), thread)
        if is_load:
            values = np.zeros((len(inside), size), np.uint8)
            values[inside] = threads.load("global", addresses[inside], size, by[inside])
            threads.store("shared", in_shared, values, by)
            (barrier,) = _mbarriers(threads, instruction.operands[2], by[:1])
            _advance(barrier, 0, -values.size)
        else:
            values = threads.load("shared", in_shared[inside], size, by[inside])
            threads.store("global", addresses[inside], values, by[inside])


def _elements(described: np.void, corner: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """The size of an element, the address of each one in the tile, and which of them the tensor has."""
    rank, size = len(corner), _ELEMENT_BYTES[described["elemtype"][0]]
    (base,), strides = described["global_address"], described["global_stride"][: rank - 1]
    if described["interleave_layout"][0] or described["fill_mode"][0] or described["rank"][0] != rank - 1:
        raise Fault("an unknown kind of tensor map")
    if base % 16 or (strides % 16).any() or corner[0] * size % 16:
        raise Fault("a misaligned tensor map")
    index = np.indices(described["box_dim"][:rank][::-1]).reshape(rank, -1)[::-1] + corner[:, None]
    inside = ((index >= 0) & (index < described["global_dim"][:rank, None])).all(0)
    return size, base + np.array([size, *strides]) @ index, inside


def _keys(threads: Threads, address: Address, who: np.ndarray) -> list[tuple[int, int]]:
    return [*zip(threads.program[who].tolist(), threads.resolve(address, "shared", who)[1].tolist())]


def _mbarriers(threads: Threads, address: Address, who: np.ndarray) -> list[Mbarrier]:
    return [threads.mbarriers[key] for key in _keys(threads, address, who)]


def _advance(barrier: Mbarrier, arrivals: int, announced_bytes: int) -> None:
    barrier.awaited_arrivals -= arrivals
    barrier.awaited_bytes += announced_bytes
    if not barrier.awaited_arrivals and not barrier.awaited_bytes:
        barrier.awaited_arrivals, barrier.phase = barrier.arrivals, barrier.phase ^ 1


@executes("mbarrier.init")
def _initialise(threads: Threads, instruction: PtxInstruction) -> None:
    (address, count), who = instruction.operands, threads.active_threads
    for key, arrivals in zip(_keys(threads, address, who), threads.get(count, "u32")[who].tolist()):
        threads.mbarriers[key] = Mbarrier(arrivals, arrivals)


@executes("mbarrier.arrive.expect_tx", "release cta")
def _announce_bytes(threads: Threads, instruction: PtxInstruction) -> None:
    (_, address, count), who = instruction.operands, threads.active_threads
    for barrier, size in zip(_mbarriers(threads, address, who), threads.get(count, "u32")[who].tolist()):
        _advance(barrier, 1, size)


@executes("mbarrier.try_wait.parity", "acquire cta")
def _wait(threads: Threads, instruction: PtxInstruction) -> None:
    """Copies are complete at once, so a phase that has not ended by now never will."""
    (target, address, parity, *_), who = (
        instruction.operands,
        threads.numbers[threads.active & (threads.lane == 0)],
    )
    phases = np.array([barrier.phase for barrier in _mbarriers(threads, address, who)])
    if (phases == threads.get(parity, "u32")[who] & 1).any():
        raise Fault("a deadlock: a wait on an mbarrier that nothing will complete")
    threads.set(target, np.ones(threads.count, bool))
