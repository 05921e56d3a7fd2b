"""Convolution of any rank, as one matrix product of sliding windows and the weight."""

from __future__ import annotations

from collections.abc import Sequence

from tritonexec.builder.core import Value, op
from tritonexec.builder.shapes import remap
from tritonexec.builder.windows import (
    Pads,
    Sizes,
    batched,
    batched_like,
    per_axis,
    register_for_rank,
    slide,
    symmetric,
    unfold,
)
from tritonexec.ir.primitives import Matmul
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import below, ceil_div
from tritonexec.ir.symbolic.expr import Dim, Index
from tritonexec.ir.symbolic.indices import flatten, product


def convolve(
    x: Value, weight: Value, bias: Value | None, stride: Sizes, pads: Pads, dilation: Sizes, groups: int = 1
) -> Value:
    """Convolves `[batch, channels, *spatial]`, with separate padding before and after each axis."""
    fits = x.ndim == weight.ndim > 2 and x.dtype == weight.dtype and groups > 0
    fits = fits and x.shape[1] == weight.shape[1] * groups and weight.shape[0] % groups == 0
    require(fits, f"cannot convolve {x.node.type} with {weight.node.type} in {groups} groups")
    outputs, channels, *kernel = weight.shape
    _require_bias(bias, outputs)
    windows = slide(x, kernel, stride, pads, dilation)
    positions = (x.shape[0], *(each.count for each in windows))
    rows, taps, width = product(positions), product(kernel), outputs // groups
    batch = (groups,) if groups > 1 else ()

    patches = unfold(x, windows)
    if batch:
        patches = patches.reshape((rows, taps, groups, channels)).movedim(2, 0)
    operands = [
        patches.reshape((*batch, rows, taps * channels)),
        weight.movedim(1, -1).reshape((*batch, width, taps * channels)).transpose(-1, -2),
        *([] if bias is None else [bias.reshape((*batch, width))]),
    ]
    result = x.builder.emit(Matmul(x.dtype), *operands)
    return (result.transpose(0, 1) if batch else result).reshape((*positions, outputs)).movedim(-1, 1)


def _require_bias(bias: Value | None, outputs: Dim) -> None:
    if bias is not None:
        require(bias.shape == (outputs,), f"expected a bias of shape [{outputs}], got {bias.node.type}")


def convolve_transposed(
    x: Value, weight: Value, bias: Value | None, stride: Sizes, pads: Pads, dilation: Sizes, groups: int = 1
) -> Value:
    """The transpose of `convolve`. `pads` is cut from the full result; a negative amount extends it.

    With stride s, the results at s * q + r use only the taps r, r + s, and so on. So each phase r is a
    plain convolution, and all phases are computed at once as extra channels, then interleaved. Along an
    axis whose taps do not split evenly into phases, zeros go between the input's elements instead.
    """
    fits = x.ndim == weight.ndim == len(pads) + 2 > 2 and groups > 0
    fits = fits and x.shape[1] == weight.shape[0] and x.shape[1] % groups == 0
    require(
        fits, f"cannot convolve {x.node.type} with the transpose of {weight.node.type} in {groups} groups"
    )
    _require_bias(bias, weight.shape[1] * groups)
    rank = x.ndim - 2
    steps, gaps = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    phases, margins, kept = [], [], []
    for axis, step, gap, (before, after) in zip(range(2, x.ndim), steps, gaps, pads):
        size = weight.shape[axis]
        length = (x.shape[axis] - 1) * step + (size - 1) * gap + 1 - before - after
        require(not below(length, 1), f"the padding leaves nothing of axis {axis}")
        if step > 1 and (gap > 1 or size % step != 0):
            x, step = _dilate(x, axis, step), 1
        first, count = before // step, ceil_div(before % step + length, step)
        phases.append(step)
        margins.append(((size // step - 1) * gap - first, first + count - x.shape[axis]))
        kept.append((before % step, length))

    if bias is not None:
        bias = bias.reshape((groups, 1, weight.shape[1])).expand((groups, product(phases), weight.shape[1]))
        bias = bias.flatten()
    result = convolve(x, _phase_weights(weight, phases, groups), bias, 1, margins, gaps, groups)
    return _interleave(result, phases, groups, kept)


def _dilate(x: Value, axis: int, step: int) -> Value:
    """`x` with `step - 1` zeros after each element along `axis`."""
    return x.unsqueeze(axis + 1).pad([0, 0] * (x.ndim - axis - 1) + [0, step - 1]).flatten(axis, axis + 1)


def _phase_weights(weight: Value, phases: Sequence[int], groups: int) -> Value:
    """A plain convolution's weight, with reversed taps and output channels `(group, *phase, output)`."""
    inputs, outputs, *kernel = weight.shape
    channels, taps = inputs // groups, [size // step for size, step in zip(kernel, phases)]
    rank = len(phases)

    def source(index: Index) -> Index:
        group, output, channel = index[0], index[rank + 1], index[rank + 2]
        within = [(n - 1 - tap) * s + r for r, tap, n, s in zip(index[1:], index[-rank:], taps, phases)]
        return (group * channels + channel, output, *within)

    return remap(weight, (groups, *phases, outputs, channels, *taps), source).flatten(0, rank + 1)


def _interleave(x: Value, phases: Sequence[int], groups: int, kept: Sequence[tuple[Dim, Dim]]) -> Value:
    """Moves the phases from the channels into space, and keeps a `(start, length)` of each axis."""
    if product(phases) == 1:
        return x
    outputs = x.shape[1] // (groups * product(phases))

    def source(index: Index) -> Index:
        sample, group, output, *spatial = index
        spatial = [i + start for i, (start, _) in zip(spatial, kept)]
        phase = [i % step for i, step in zip(spatial, phases)]
        channel = flatten([group, *phase, output], [groups, *phases, outputs])
        return (sample, channel, *(i // step for i, step in zip(spatial, phases)))

    return remap(x, (x.shape[0], groups, outputs, *(length for _, length in kept)), source).flatten(1, 2)


def _named_pads(padding: str, kernel: Sequence[Dim], stride: Sizes, dilation: Sizes) -> Pads:
    rank = len(kernel)
    require(padding in ("same", "valid"), f"there is no padding {padding!r}")
    if padding == "valid":
        return symmetric(0, rank)
    require(per_axis(stride, rank, "stride") == (1,) * rank, "padding='same' needs a stride of 1")
    totals = [(size - 1) * gap for size, gap in zip(kernel, per_axis(dilation, rank, "dilation"))]
    return [(total // 2, total - total // 2) for total in totals]


@op
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    transposed: bool = False,
    output_padding: Sizes = 0,
    groups: int = 1,
) -> Value:
    rank = weight.ndim - 2
    require(rank > 0, f"the weight needs a spatial axis, got {weight.node.type}")
    if isinstance(padding, str) and not transposed:
        pads = _named_pads(padding, weight.shape[2:], stride, dilation)
    else:
        pads = symmetric(padding, rank)  # type: ignore[arg-type]
    if transposed:
        extras = per_axis(output_padding, rank, "output padding", least=0)
        pads = [(before, after - extra) for (before, after), extra in zip(pads, extras)]
    function = convolve_transposed if transposed else convolve
    return batched_like(function(batched(x, rank), weight, bias, stride, pads, dilation, groups), x)


def _register(rank: int) -> None:
    """Adds `conv1d` and `conv_transpose1d`, and likewise for another rank."""

    def checked(weight: Value) -> Value:
        require(weight.ndim == rank + 2, f"the weight needs {rank} spatial axes, got {weight.node.type}")
        return weight

    def conv(
        x: Value,
        weight: Value,
        bias: Value | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Value:
        return convolution(x, checked(weight), bias, stride, padding, dilation, groups=groups)

    def conv_transpose(
        x: Value,
        weight: Value,
        bias: Value | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Value:
        return convolution(x, checked(weight), bias, stride, padding, dilation, True, output_padding, groups)

    register_for_rank(rank, conv, conv_transpose)


for _rank in (1, 2, 3):
    _register(_rank)
