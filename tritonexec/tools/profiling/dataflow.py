"""Draws the fused graph from top to bottom, in the order of the run. Long edges run in lanes at the left."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tritonexec.plan import Buffer, Role
from tritonexec.tools.profiling.charts import category
from tritonexec.tools.profiling.markup import Markup, tag
from tritonexec.tools.profiling.rows import Row, sized
from tritonexec.tools.profiling.text import listed, printable, shortened, time_text

WIDTH, HEIGHT, GAP, SPACING, LANE, MARGIN = 400, 42, 24, 10, 7, 10  # Pixels.
CHARACTER_WIDTH = 6.9
BOXES_PER_LEVEL = 2
MAX_LANES = 12  # Further edges share lanes.


@dataclass(eq=False)
class Box:
    """A step, or a tensor that enters or leaves the run."""

    title: str
    details: Sequence[str]
    sources: list[Box] = field(default_factory=list)
    row: int | None = None
    level: int = 0
    x: float = 0
    width: float = 0

    @property
    def y(self) -> int:
        return MARGIN + self.level * (HEIGHT + GAP)

    @property
    def middle(self) -> float:
        return self.x + self.width / 2


def fused_graph(rows: Sequence[Row], sizes: Mapping[str, int]) -> Markup:
    boxes = _boxes(rows, sizes)
    levels = _levels(boxes)
    lanes = _lanes(boxes)
    left = MARGIN + LANE * (max(lanes.values(), default=-1) + 2)
    for level in levels:
        for position, box in enumerate(level):
            box.width = (WIDTH - SPACING * (len(level) - 1)) / len(level)
            box.x = left + position * (box.width + SPACING)
    edges = [
        _edge(source, box, left - LANE * (lanes.get(source, 0) + 2))
        for box in boxes
        for source in box.sources
    ]
    head = tag("path", d="M0 0L6 3L0 6z")
    arrow = tag("marker", head, id="arrow", refX=5, refY=3, markerWidth=6, markerHeight=6, orient="auto")
    width, height = left + WIDTH + MARGIN, len(levels) * (HEIGHT + GAP)
    drawn = [_box(box, rows) for box in boxes]
    return tag("svg", tag("defs", arrow), edges, drawn, viewBox=f"0 0 {width} {height}", class_="flow")


def _boxes(rows: Sequence[Row], sizes: Mapping[str, int]) -> list[Box]:
    boxes: list[Box] = []
    writers: dict[tuple[Role, int | str], Box] = {}

    def port(buffer: Buffer, *sources: Box) -> Box:
        boxes.append(Box(f"{buffer.role.value} {buffer.name}", [str(sized(buffer.type, sizes))], [*sources]))
        return boxes[-1]

    for number, row in enumerate(rows):
        if row.step is None:
            continue
        for buffer in row.step.reads:
            if buffer.role in (Role.INPUT, Role.STATE) and (buffer.role, buffer.key) not in writers:
                writers[buffer.role, buffer.key] = port(buffer)
        sources = (writers[b.role, b.key] for b in row.step.reads if (b.role, b.key) in writers)
        box = Box(row.name, [origin.name for origin in row.origins], [*dict.fromkeys(sources)], number)
        boxes.append(box)
        for buffer in row.step.writes:
            if buffer.role is not Role.FAULT:
                writers[buffer.role, buffer.key] = box
            if buffer.role in (Role.OUTPUT, Role.STATE, Role.INPUT):
                port(buffer, box)
    return boxes


def _levels(boxes: Sequence[Box]) -> list[list[Box]]:
    """Consecutive boxes are drawn side by side if neither reads the other."""
    levels: list[list[Box]] = []
    for box in boxes:
        if (
            not levels
            or len(levels[-1]) == BOXES_PER_LEVEL
            or any(each in levels[-1] for each in box.sources)
        ):
            levels.append([])
        box.level = len(levels) - 1
        levels[-1].append(box)
    return levels


def _lanes(boxes: Sequence[Box]) -> dict[Box, int]:
    """A lane for each box that is read further down than the next level. All its readers share it."""
    ends = {source: box.level for box in boxes for source in box.sources if box.level > source.level + 1}
    lanes: dict[Box, int] = {}
    busy: list[tuple[int, int]] = []
    free: list[int] = []
    for box in filter(ends.__contains__, boxes):
        while busy and busy[0][0] <= box.level:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (ends[box], lane))
        lanes[box] = lane % MAX_LANES
    return lanes


def _edge(source: Box, target: Box, lane: float) -> Markup:
    top, bottom = source.y + HEIGHT, target.y
    if target.level == source.level + 1:
        x0, x1 = source.middle, target.middle
        if source.width != target.width:  # The narrow one lies within the wide one, so go straight down.
            x0 = x1 = x0 if source.width < target.width else x1
        path = f"M{x0:g} {top}C{x0:g} {top + 16} {x1:g} {bottom - 20} {x1:g} {bottom}"
    else:
        path = (
            f"M{source.x + 18:g} {top}v2q0 5 -5 5H{lane + 5:g}q-5 0 -5 5V{bottom - 17}q0 5 5 5"
            f"H{target.x + 27:g}q5 0 5 5V{bottom}"
        )
    return tag("path", d=path, class_="edge", data_from=source.row, data_to=target.row)


def _box(box: Box, rows: Sequence[Row]) -> Markup:
    room = int((box.width - 24) / CHARACTER_WIDTH)
    duration = "" if box.row is None else time_text(rows[box.row].duration)
    return tag(
        "g",
        tag("title", box.title),
        tag("rect", width=box.width, height=HEIGHT, rx=14 if box.row is None else 5),
        tag("text", shortened(printable(box.title), room - len(duration) - 1), x=12, y=17, class_="title"),
        tag("text", duration, x=box.width - 10, y=17, text_anchor="end"),
        tag("text", listed([*map(printable, box.details)], room), x=12, y=33),
        transform=f"translate({box.x:g} {box.y})",
        class_="port" if box.row is None else f"box {category(rows[box.row])}",
        data_row=box.row,
    )
