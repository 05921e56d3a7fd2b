"""Checks a packed plan by simulating its steps, independently of the lifetimes that packing used."""

from __future__ import annotations

import bisect

from tritonexec.errors import Error
from tritonexec.plan import ALIGNMENT, Buffer, Copy, Plan, Role


class HazardError(Error):
    """A plan would read memory that does not hold the value it expects. That is the compiler's fault."""


def check_hazards(plan: Plan) -> None:
    """Every buffer that a step uses must be intact, even after that step's own writes."""
    arenas = {device: _Arena() for device in plan.arena_sizes}
    written: set[Buffer] = set()
    for position, step in enumerate(plan.steps):
        reads, writes = ([each for each in group if each.capacity] for group in (step.reads, step.writes))
        for buffer in reads:
            if buffer.role in (Role.ARENA, Role.OUTPUT) and buffer not in written:
                raise _hazard(position, buffer, "is read before it is written")
        for buffer in writes:
            if buffer.role is Role.CONSTANT:
                raise _hazard(position, buffer, "is a constant, and is written")
            if buffer.role is Role.ARENA:
                start = plan.offsets[buffer]
                stop = start + buffer.capacity
                if start < 0 or start % ALIGNMENT or stop > plan.arena_sizes[buffer.device]:
                    raise _hazard(position, buffer, "is misaligned or lies outside its arena")
                if buffer not in written:
                    arenas[buffer.device].overwrite(start, stop, buffer)
            written.add(buffer)
        for buffer in reads + writes:
            if buffer.role is not Role.ARENA:
                continue
            if buffer.device != step.device and not isinstance(step, Copy):
                raise _hazard(position, buffer, f"lies on {buffer.device}, and is used from {step.device}")
            if buffer not in arenas[buffer.device].intact:
                raise _hazard(position, buffer, "shares bytes with another buffer that is live")


class _Arena:
    """Tracks which buffers are intact: written, and not overwritten since."""

    def __init__(self) -> None:
        self.intact: set[Buffer] = set()
        self.ranges: list[tuple[int, int, Buffer]] = []  # Disjoint and sorted.

    def overwrite(self, start: int, stop: int, buffer: Buffer) -> None:
        left = bisect.bisect_right(self.ranges, start, key=lambda each: each[1])
        right = bisect.bisect_left(self.ranges, stop, key=lambda each: each[0])
        self.intact.difference_update(lost for _, _, lost in self.ranges[left:right])
        self.intact.add(buffer)
        self.ranges[left:right] = [(start, stop, buffer)]


def _hazard(position: int, buffer: Buffer, problem: str) -> HazardError:
    name = buffer.name or f"{buffer.role.value} {buffer.key}"
    return HazardError(f"the compiler made a faulty plan: at step {position}, {name!r} {problem}")
