"""Global memory: the caller's own buffers, with every access checked.

Each buffer lies far from the others in the emulated address space, so a stray access hits nothing even where
the real buffers are neighbours in an arena. Buffers that really overlap form one region, and still overlap.
"""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from emulator.fault import Fault

REGION_BITS = 40  # A pointer that was cut to 32 bits misses every region.
PAGE_BYTES = 4096  # An emulated address keeps the real one's offset in its page, and so its alignment.
NOBODY = 0


@dataclass(frozen=True, eq=False)
class PointerArgument:
    """A pointer argument. Accesses outside `content`, a flat array of bytes, are faults."""

    name: str
    content: np.ndarray
    writable: bool = True
    constant: bool = False  # No kernel writes it, so it may be read before the previous kernel has ended.


@dataclass(frozen=True)
class Accessors:
    """The threads that make one access, with an element for each."""

    warps: np.ndarray  # Numbered across the grid, from 1.
    barriers: np.ndarray  # How many of its program's barriers the thread has passed.
    early: bool  # Whether any has yet to wait for the previous kernel.

    def __getitem__(self, chosen: np.ndarray | slice) -> Accessors:
        return Accessors(self.warps[chosen], self.barriers[chosen], self.early)


def windows(array: np.ndarray, count: int) -> np.ndarray:
    """A view whose element `i` is `array[i : i + count]`, which lets NumPy move a vector at once."""
    length, size = max(len(array) - count + 1, 0), array.itemsize
    return np.ndarray(length, f"V{count * size}", array, strides=(size,))


def gather(array: np.ndarray, starts: np.ndarray, count: int) -> np.ndarray:
    """A row of `count` elements from each start."""
    return windows(array, count)[starts].view(array.dtype).reshape(-1, count)


def scatter(array: np.ndarray, starts: np.ndarray, rows: np.ndarray) -> None:
    targets = windows(array, rows.shape[1])
    targets[starts] = np.ascontiguousarray(rows).view(targets.dtype)[:, 0]


class GlobalRegion:
    """Overlapping buffers, with the warp that last changed each byte, and when.

    Two accesses are ordered if one warp makes both, or if a barrier of their program lies between them. A
    write that changes nothing races with nothing: Triton often has several threads store one value.
    """

    def __init__(self, buffers: Sequence[PointerArgument], number: int, warps_per_program: int) -> None:
        self.name = " or ".join(buffer.name for buffer in buffers)
        self.writable = any(buffer.writable for buffer in buffers)
        self.constant = all(buffer.constant for buffer in buffers)
        self.real_start = buffers[0].content.ctypes.data
        self.start = (2 * number + 1 << REGION_BITS - 1) + self.real_start % PAGE_BYTES
        size = max(each.content.ctypes.data + each.content.size for each in buffers) - self.real_start
        self.content = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.real_start))
        self._warps_per_program = warps_per_program
        self._writers: tuple[np.ndarray, np.ndarray] | None = None
        self._reads: list[tuple[np.ndarray, int, Accessors]] = []

    def read(self, offsets: np.ndarray, width: int, by: Accessors) -> np.ndarray:
        if by.early and not self.constant:
            raise Fault(f"{self.name} is read before the wait for the previous kernel, and is no constant")
        if self.writable:
            self._reads.append((offsets, width, by))
        return gather(self.content, offsets, width)

    def write(self, offsets: np.ndarray, rows: np.ndarray, by: Accessors, atomic: bool) -> None:
        if by.early:
            raise Fault(f"{self.name} is written before the wait for the previous kernel")
        if not self.writable:
            raise Fault(f"{self.name} is written, but may only be read")
        width = rows.shape[1]
        changed = gather(self.content, offsets, width) != rows
        scatter(self.content, offsets, rows)
        overwritten = gather(self.content, offsets, width) != rows
        if not atomic and (overwritten.any() or (changed & self._unordered(offsets, width, by)).any()):
            raise Fault(f"a race: two threads write different values to one place in {self.name}")
        if self._writers is None:
            self._writers = np.zeros(len(self.content), np.int32), np.zeros(len(self.content), np.int32)
        for record, values in zip(self._writers, (by.warps, by.barriers)):
            scatter(record, offsets, np.where(changed, values[:, None], gather(record, offsets, width)))

    def check_reads(self) -> None:
        """At the end of a launch, since the write that races with a read may have run after it."""
        if self._writers is not None and any(self._unordered(*read).any() for read in self._reads):
            raise Fault(f"a race: one warp reads what another writes in {self.name}")

    def _unordered(self, offsets: np.ndarray, width: int, by: Accessors) -> np.ndarray:
        """For each byte, whether another warp changes it with no barrier in between."""
        if self._writers is None:
            return np.zeros((), bool)
        writer, barriers = (gather(record, offsets, width) for record in self._writers)
        warp = by.warps[:, None]
        other_program = (writer - 1) // self._warps_per_program != (warp - 1) // self._warps_per_program
        return (writer != NOBODY) & (writer != warp) & (other_program | (barriers == by.barriers[:, None]))


class GlobalMemory:
    """Its methods take an int64 address for each thread, and move a row of bytes for each."""

    def __init__(self, buffers: Sequence[PointerArgument], warps_per_program: int) -> None:
        self.bytes_read: Counter[str] = Counter()
        self.bytes_written: Counter[str] = Counter()
        self.addresses: dict[PointerArgument, int] = {}
        self._regions: dict[int, GlobalRegion] = {}
        for number, group in enumerate(_overlapping(buffers), 1):
            region = self._regions[number] = GlobalRegion(group, number, warps_per_program)
            for buffer in group:
                self.addresses[buffer] = region.start + buffer.content.ctypes.data - region.real_start

    def load(self, addresses: np.ndarray, width: int, by: Accessors, atomic: bool = False) -> np.ndarray:
        rows = np.empty((len(addresses), width), np.uint8)
        for region, offsets, chosen in self._locate(addresses, width):
            rows[chosen] = (
                gather(region.content, offsets, width) if atomic else region.read(offsets, width, by[chosen])
            )
            self.bytes_read[region.name] += width * len(offsets)
        return rows

    def store(self, addresses: np.ndarray, rows: np.ndarray, by: Accessors, atomic: bool = False) -> None:
        for region, offsets, chosen in self._locate(addresses, rows.shape[1]):
            region.write(offsets, rows[chosen], by[chosen], atomic)
            self.bytes_written[region.name] += rows.shape[1] * len(offsets)

    def check_reads(self) -> None:
        for region in self._regions.values():
            region.check_reads()

    def _locate(
        self, addresses: np.ndarray, width: int
    ) -> Iterator[tuple[GlobalRegion, np.ndarray, np.ndarray | slice]]:
        """Each region that is touched, the offsets within it, and which addresses those are."""
        if not len(addresses):
            return
        low, high = int(addresses.min()), int(addresses.max())
        if low >> REGION_BITS != high >> REGION_BITS:
            for number in np.unique(numbers := addresses >> REGION_BITS):
                for region, offsets, _ in self._locate(addresses[numbers == number], width):
                    yield region, offsets, numbers == number
            return
        if (found := self._regions.get(low >> REGION_BITS)) is None:
            raise Fault(f"an access outside every buffer, at {low:#x}")
        if low < found.start or high + width > found.start + len(found.content):
            byte = (low if low < found.start else high) - found.start
            raise Fault(f"an access outside {found.name}: {width} bytes at {byte}, of {len(found.content)}")
        if int(np.bitwise_or.reduce(addresses)) % width:
            raise Fault(f"a misaligned access of {width} bytes to {found.name}")
        yield found, addresses - found.start, slice(None)


def _overlapping(buffers: Sequence[PointerArgument]) -> list[list[PointerArgument]]:
    groups: list[list[PointerArgument]] = [[buffer] for buffer in buffers if not buffer.content.size]
    end = 0
    for buffer in sorted(buffers, key=lambda each: each.content.ctypes.data):
        if buffer.content.size:
            if buffer.content.ctypes.data >= end:
                groups.append([])
            groups[-1].append(buffer)
            end = max(end, buffer.content.ctypes.data + buffer.content.size)
    return groups
