"""Builds HTML and SVG. A plain string is always escaped; only what `tag` made is not."""

from __future__ import annotations

import html
import keyword
import re
from collections.abc import Iterable

from tritonexec.tools.profiling.text import printable


class Markup(str):
    """Text that is markup already."""


Content = str | Iterable["Content"]

_TOKENS = re.compile(
    rf"(?P<comment>#[^\n]*)|(?P<keyword>\b(?:{'|'.join(keyword.kwlist)})\b|@[\w.]+)"
    r"|(?P<call>\b(?:tl|libdevice)\.[\w.]+)|(?P<number>\b\d[\d.]*(?:e[-+]?\d+)?\b)"
)


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """An element. `class_` and `data_row` are spelt `class` and `data-row`, and None is left out."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>{_joined(children)}</{name}>")


def highlighted(source: str) -> Markup:
    pieces, end = [], 0
    for match in _TOKENS.finditer(source):
        pieces += [html.escape(source[end : match.start()]), tag("span", match[0], class_=match.lastgroup)]
        end = match.end()
    return Markup("".join(pieces) + html.escape(source[end:]))


def _attribute(value: object) -> str:
    return f"{round(value, 3):g}" if isinstance(value, float) else html.escape(printable(str(value)))


def _joined(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    return html.escape(printable(content)) if isinstance(content, str) else "".join(map(_joined, content))
