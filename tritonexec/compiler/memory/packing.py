"""Packs blocks with known lifetimes into as few bytes as it can.

Each block in turn takes the lowest gap that is free for its whole life. Largest first is usually optimal.
If not, other orders are tried, and then each is retried with the blocks that ended up too high placed first.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

GOOD_ENOUGH = 1.02  # The search stops within this factor of the lower bound, the peak of live bytes.
PLACEMENT_BUDGET = 20_000  # The most blocks placed over all retries, so a long plan is retried less.


@dataclass(frozen=True)
class Block:
    """`size` bytes, needed from step `start` up to but not including step `stop`."""

    size: int
    start: int
    stop: int


_ORDERS: tuple[Callable[[Block], tuple[int, ...]], ...] = (
    lambda block: (-block.size, block.start),
    lambda block: (block.start - block.stop, -block.size),
    lambda block: ((block.start - block.stop) * block.size, block.start),
    lambda block: (block.start, -block.size),
)


def pack(blocks: Sequence[Block]) -> list[int]:
    """An offset for each block, such that no two that are live at once overlap."""
    goal = peak(blocks) * GOOD_ENOUGH
    tried = []
    for offsets in _attempts(blocks, goal):
        if height(blocks, offsets) <= goal:
            return offsets
        tried.append(offsets)
    return min(tried, key=lambda offsets: height(blocks, offsets))


def peak(blocks: Sequence[Block]) -> int:
    """The most bytes that are live at once."""
    changes: Counter[int] = Counter()
    for block in blocks:
        changes[block.start] += block.size
        changes[block.stop] -= block.size
    return max(itertools.accumulate(changes[step] for step in sorted(changes)), default=0)


def height(blocks: Sequence[Block], offsets: Sequence[int]) -> int:
    return max((offset + block.size for block, offset in zip(blocks, offsets)), default=0)


def _attempts(blocks: Sequence[Block], goal: float) -> Iterator[list[int]]:
    orders = [sorted(range(len(blocks)), key=lambda i: rank(blocks[i])) for rank in _ORDERS]
    retries = min(PLACEMENT_BUDGET // (len(orders) * len(blocks) + 1), 8)
    for _ in range(1 + retries):
        for order in orders:
            offsets = _first_fit(blocks, order)
            yield offsets
            order.sort(key=lambda i: offsets[i] + blocks[i].size <= goal)


def _first_fit(blocks: Sequence[Block], order: Sequence[int]) -> list[int]:
    taken = _Occupancy(max((block.stop for block in blocks), default=0))
    offsets = [0] * len(blocks)
    for i in order:
        if blocks[i].size:
            offsets[i] = taken.place(blocks[i])
    return offsets


class _Occupancy:
    """The bytes in use at each step, as a segment tree over the steps.

    A node holds sets of bytes, each as its ranges' sorted endpoints. Neighbouring ranges merge, so placing
    a block costs about the logarithm of the plan's length, however many blocks are live beside it.
    """

    def __init__(self, steps: int) -> None:
        self.leaves = 1 << steps.bit_length()
        self.throughout: defaultdict[int, list[int]] = defaultdict(list)  # Used at all of the node's steps.
        self.within: defaultdict[int, list[int]] = defaultdict(list)  # Used by blocks at or below the node.

    def place(self, block: Block) -> int:
        covered, above = self._nodes(block)
        used = [self.within[node] for node in covered] + [self.throughout[node] for node in above]
        offset = 0
        for low, high in sorted(pair for edges in used if edges for pair in zip(edges[::2], edges[1::2])):
            if offset + block.size <= low:
                break
            offset = max(offset, high)
        for edges in [self.throughout[node] for node in covered] + [self.within[n] for n in covered + above]:
            _add_range(edges, offset, offset + block.size)
        return offset

    def _nodes(self, block: Block) -> tuple[list[int], list[int]]:
        """The nodes that together make up the block's life, and their ancestors."""
        covered = []
        left, right = self.leaves + block.start, self.leaves + block.stop
        while left < right:
            covered += [left] * (left % 2) + [right - 1] * (right % 2)
            left, right = (left + 1) // 2, right // 2
        above: set[int] = set()
        for node in covered:
            while (node := node // 2) and node not in above:
                above.add(node)
        return covered, list(above)


def _add_range(edges: list[int], low: int, high: int) -> None:
    left, right = bisect.bisect_left(edges, low), bisect.bisect_right(edges, high)
    edges[left:right] = [low] * (1 - left % 2) + [high] * (1 - right % 2)
