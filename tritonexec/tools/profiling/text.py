"""Formats names and figures for display."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` on one line, with control characters and lone surrogates escaped."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def listed(names: Sequence[str], width: int) -> str:
    """As many of the names as fit, and a count of the others."""
    shown: list[str] = []
    for name in names:
        if shown and len(", ".join([*shown, name])) > width - 5:
            return f"{', '.join(shown)} +{len(names) - len(shown)}"
        shown.append(shortened(name, width))
    return ", ".join(shown)


def time_text(microseconds: float) -> str:
    return _scaled(microseconds, 1000, ("µs", "ms", "s"))


def bytes_text(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB"))


def rate_text(count: int, microseconds: float) -> str:
    if not microseconds:
        return ""
    return _scaled(count / microseconds * 1e6, 1000, ("B/s", "kB/s", "MB/s", "GB/s", "TB/s"))


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while value >= base and power + 1 < len(units):
        value, power = value / base, power + 1
    return f"{value:.0f} {units[power]}" if value >= 100 else f"{value:.3g} {units[power]}"
