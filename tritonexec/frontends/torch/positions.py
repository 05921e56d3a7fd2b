"""Slices at a position that a tensor holds, as in `cache[:, start : start + n]` with `start = x.item()`."""

from __future__ import annotations

from typing import Any

import torch

from tritonexec.builder import Value
from tritonexec.builder.indexing import wrapped
from tritonexec.builder.measuring import measure
from tritonexec.frontends.torch.aliasing import Alias, AliasGroup
from tritonexec.frontends.torch.dynamic_shapes import Sizes
from tritonexec.ir.symbolic.expr import Dim

SLICES = ("slice", "narrow", "select")


class _Window(AliasGroup):
    """Some slices of another tensor: reading gathers them, and writing scatters them back."""

    def __init__(self, whole: Alias, axis: int, positions: Value) -> None:
        self._whole, self._axis, self._positions = whole, axis, positions
        self._seen: tuple[Value, Value] | None = None  # What the whole was, and what the window held then.

    @property  # type: ignore[override]
    def value(self) -> Value:
        whole = self._whole.read()
        if self._seen is None or self._seen[0] is not whole:
            self._seen = whole, whole.index_select(self._axis, self._positions)
        return self._seen[1]

    @value.setter
    def value(self, new: Value) -> None:
        self._whole.write(self._whole.read().index_copy(self._axis, self._positions, new))
        self._seen = self._whole.read(), new


def sliced(name: str, whole: Alias, traced: torch.Tensor, sizes: Sizes, *arguments: Any) -> Alias:
    """The result of one of `SLICES`, whose length torch has proved or assumed, or else left open."""
    x, (axis, start, *rest) = whole.read(), arguments
    size = x.shape[axis]

    def place(position: Value | Dim) -> Value:
        value = position if isinstance(position, Value) else x.builder.full((), position, torch.int64)
        return wrapped(value, size)

    def clamped(position: Value | Dim | None, default: Dim) -> Value:
        return place(default if position is None else position).clamp_min(0).minimum(place(size))

    if name == "select":
        positions = place(start).reshape(1)
    elif name == "narrow":
        positions = place(start) + x.builder.arange(sizes.shape(traced)[axis])
    else:
        end, step = rest[0] if rest else None, rest[1] if len(rest) > 1 else 1
        first = clamped(start, 0)
        length = (clamped(end, size) - first + step - 1) // step
        if sizes.is_new(traced.shape[axis]):
            sizes.measured[str(traced.shape[axis])] = measure(length.clamp_min(0), bound=size)
        # A slice that the end of the axis cuts short would have another shape, so it is out of range.
        count = sizes.shape(traced)[axis]
        positions = (first + x.builder.arange(count) * step).where(length == count, -1)
    shape = sizes.shape(traced)
    window = Alias(traced, _Window(whole, axis, positions), whole.follows_input)
    return Alias(traced, window.storage, whole.follows_input, window, lambda each: each.reshape(shape))
