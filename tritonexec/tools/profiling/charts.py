"""Draws the timeline and the arenas. Widths are percentages, so a chart stretches without distortion."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from tritonexec.compiler.memory.lifetimes import lifetimes
from tritonexec.plan import Launch, Plan
from tritonexec.tools.profiling.markup import Markup, tag
from tritonexec.tools.profiling.rows import Kind, Row, sized
from tritonexec.tools.profiling.text import bytes_text, time_text

TRACK, AXIS, ARENA_HEIGHT = 44, 22, 170  # Pixels.
CATEGORIES = ("matmul", "attention", "reduction", "pointwise", "kernel", "copy", "host")


def category(row: Row) -> str:
    """The category that gives a row its colour. A generated kernel's name begins with its template."""
    if not isinstance(row.step, Launch):
        return row.kind.value
    template = row.name.partition("_")[0]
    return template if template in CATEGORIES else row.kind.value


def timeline(rows: Sequence[Row]) -> Markup:
    """The steps end to end, on a track for each device."""
    total = sum(row.duration for row in rows) or 1.0
    devices = list(dict.fromkeys(row.device for row in rows if row.step))
    bars = [
        tag(
            "rect",
            tag("title", f"{row.name}: {time_text(row.duration)}"),
            x=_percent(row.start / total),
            width=_percent(row.duration / total),
            y=devices.index(row.device) * TRACK + 4,
            height=TRACK - 8,
            class_=f"mark {category(row)}",
            data_row=number,
        )
        for number, row in enumerate(rows)
        if row.kind is not Kind.RESHAPE
    ]
    height = len(devices) * TRACK
    ticks = [(at / total, time_text(at)) for at in _ticks(total)]
    labels = [(position * TRACK + TRACK / 2, device) for position, device in enumerate(devices)]
    return _chart(height, labels, ticks, bars)


def arena(rows: Sequence[Row], plan: Plan, sizes: Mapping[str, int], device: str) -> Markup:
    """Draws each intermediate as a block, with its lifetime along x and its bytes in the arena along y."""
    steps = [number for number, row in enumerate(rows) if row.step]
    size = plan.arena_sizes[device]
    blocks = []
    for buffer, life in lifetimes(plan.steps).items():
        if buffer.device != device or not buffer.capacity:
            continue
        offset, writer = plan.offsets[buffer], steps[life.start]
        about = f"{buffer.name}: {sized(buffer.type, sizes)}, {bytes_text(buffer.capacity)} at {offset:,}"
        block = tag(
            "rect",
            tag("title", f"{about}, steps {life.start} to {life.stop - 1}"),
            x=_percent(life.start / len(steps)),
            width=_percent((life.stop - life.start) / len(steps)),
            y=ARENA_HEIGHT * (1 - (offset + buffer.capacity) / size),
            height=max(ARENA_HEIGHT * buffer.capacity / size, 2.0),
            class_=f"mark {category(rows[writer])}",
            data_row=writer,
        )
        blocks.append(block)
    ticks = [(at / len(steps), f"step {at:.0f}") for at in _ticks(len(steps), least=1)]
    labels = [(6.0, bytes_text(size)), (ARENA_HEIGHT / 2, bytes_text(size / 2)), (ARENA_HEIGHT - 6.0, "0")]
    return _chart(ARENA_HEIGHT, labels, ticks, blocks)


def _chart(
    height: int, labels: list[tuple[float, str]], ticks: list[tuple[float, str]], marks: list[Markup]
) -> Markup:
    side = [tag("text", text, x=58, y=y + 4, text_anchor="end") for y, text in labels]
    grid = [
        (
            tag("line", x1=_percent(at), x2=_percent(at), y1=0, y2=height + AXIS - 4),
            tag("text", text, x=_percent(at), dx=4, y=height + AXIS - 6),
        )
        for at, text in ticks
    ]
    plot = tag("div", tag("svg", grid, marks, width="100%", height=height + AXIS), class_="plot")
    return tag("div", tag("svg", side, width=66, height=height + AXIS), plot, class_="chart")


def _ticks(end: float, least: float = 0.001) -> Iterator[float]:
    """Four to ten round numbers from 0, which leave room for the last one's label."""
    power = 10.0 ** math.floor(math.log10(max(end / 10, least)))
    step = next(power * each for each in (1, 2, 5, 10, 20) if end / (power * each) <= 10)
    return (step * count for count in range(11) if step * count < 0.95 * end)


def _percent(share: float) -> str:
    return f"{100 * share:.4f}%"
