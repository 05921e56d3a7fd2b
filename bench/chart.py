"""Draws a report's speed-ups over the fastest peer as an SVG bar chart."""

from __future__ import annotations

import math
from html import escape

from bench.report import Report, describe_machine
from bench.workloads import WORKLOADS

_COLOURS = {"tritonexec": "#86b6e2", "tritonexec-tuned": "#1f63a8"}
_LEGEND = {"tritonexec": "default", "tritonexec-tuned": "tune=True"}
_WIDTH, _LEFT, _SPAN, _TOP, _BAR, _GAP = 820, 130, 440, 92, 13, 10


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'


def draw(report: Report) -> str | None:
    """The chart, or None if the report compares nothing. Losses are drawn like wins."""
    ours = [r for r in report["records"] if r["study"] == "compare" and r.get("runner") in _COLOURS]
    rows = {name: [r for r in ours if r["workload"] == name and "speedup" in r] for name in WORKLOADS}
    rows = {name: records for name, records in rows.items() if records}
    if not rows:
        return None
    top = math.ceil(max(1.5, *(record["speedup"] for records in rows.values() for record in records)))
    scale, y, bars = _SPAN / top, _TOP, []
    for name, records in rows.items():
        bars.append(_text(_LEFT - 8, y + len(records) * _BAR / 2 + 4, name, 'text-anchor="end"'))
        for record in records:
            length = record["speedup"] * scale
            label = f"{record['speedup']:.2f}x {record['best_peer']}, {record['us']:.1f} µs"
            bars.append(_box(_LEFT, y, length, _BAR - 1, _COLOURS[record["runner"]]))
            bars.append(_text(_LEFT + max(length, scale) + 6, y + _BAR - 3, label, 'font-size="11"'))
            y += _BAR
        y += _GAP

    height = y + 28
    frame = [
        _box(0, 0, _WIDTH, height, "white"),
        _text(
            16,
            26,
            "Speed against the fastest of eager and torch.compile",
            'font-size="16" font-weight="bold"',
        ),
        _text(16, 46, describe_machine(report)),
    ]
    for position, (runner, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + 90 * position
        frame += [_box(x, 61, 12, 12, colour), _text(x + 17, 71, _LEGEND[runner])]
    for tick in range(0, top + 1, math.ceil(top / 8)):
        frame.append(_text(_LEFT + tick * scale, y + 14, f"{tick}x", 'text-anchor="middle"'))
    parity = _box(_LEFT + scale - 0.5, _TOP - 6, 1, y - _TOP + 6, "#222")
    root = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}"'
    style = 'font-family="sans-serif" font-size="12" fill="#222"'
    return "\n".join([f"<svg {root} {style}>", *frame, *bars, parity, "</svg>", ""])
