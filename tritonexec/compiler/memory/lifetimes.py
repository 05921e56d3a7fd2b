"""When each intermediate needs its storage.

Devices run concurrently, but each runs its own steps in plan order, and a copy synchronises both of its
devices. So the steps that touch any one arena run in plan order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tritonexec.compiler.memory.packing import Block
from tritonexec.errors import UnsupportedError
from tritonexec.ir.symbolic.expr import upper
from tritonexec.plan import Buffer, Role, Step

ARENA_ALIGNMENT = 256  # Bytes. Two buffers never share a cache line.


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, Block]:
    """Each arena buffer lives from the first step that touches it through the last."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, step in enumerate(steps):
        for buffer in step.reads + step.writes:
            if buffer.role is Role.ARENA:
                first.setdefault(buffer, position)
                last[buffer] = position
    return {buffer: Block(_padded_size(buffer), start, last[buffer] + 1) for buffer, start in first.items()}


def _padded_size(buffer: Buffer) -> int:
    if math.inf in map(upper, buffer.type.shape):
        raise UnsupportedError(f"cannot plan storage for {buffer.name!r}: {buffer.type} has no largest size")
    return -(-buffer.capacity // ARENA_ALIGNMENT) * ARENA_ALIGNMENT
