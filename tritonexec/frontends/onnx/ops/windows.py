"""Convolution and pooling, and the ops that undo them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tritonexec.builder import Value
from tritonexec.builder.convolution import convolve, convolve_transposed
from tritonexec.builder.operands import widened
from tritonexec.builder.pooling import pool_average, pool_max
from tritonexec.builder.windows import slide, unfold
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx.lowering import OperatorCall, along, choice, lower_all, lowers
from tritonexec.frontends.onnx.open_sizes import divided, is_within, same, same_shape
from tritonexec.frontends.onnx.ops.reshaping import as_shape
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import ceil_div, maximum
from tritonexec.ir.symbolic.expr import Dim
from tritonexec.ir.symbolic.indices import product

Ints = Sequence[int]


@dataclass(frozen=True)
class WindowAttributes:
    """The attributes that all of these ops share, with their defaults filled in."""

    kernel: Sequence[Dim]
    strides: Ints
    pads: Sequence[tuple[Dim, Dim]]
    dilations: Ints

    @staticmethod
    def given(kernel: Sequence[Dim], strides: Ints, pads: Ints, dilations: Ints) -> WindowAttributes:
        rank = len(kernel)
        strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
        fits = (
            len(strides) == len(dilations) == rank and len(pads) == 2 * rank and min(*strides, *dilations) > 0
        )
        require(fits, f"its strides, pads and dilations do not suit a window of {list(kernel)}")
        return WindowAttributes(kernel, strides, list(zip(pads, pads[rank:])), dilations)

    @property
    def spans(self) -> list[Dim]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations)]

    def over(self, x: Value, auto_pad: str) -> WindowAttributes:
        require(
            x.ndim == len(self.kernel) + 2, f"a window of {list(self.kernel)} does not suit {x.node.type}"
        )
        pads = self.pads
        if choice("auto_pad", auto_pad or "NOTSET", _AUTO_PADS) == "VALID":
            pads = [(0, 0)] * len(pads)
        elif auto_pad.startswith("SAME"):
            pads = [
                _halves(maximum((ceil_div(n, step) - 1) * step + span - n, 0), auto_pad)
                for n, step, span in zip(x.shape[2:], self.strides, self.spans)
            ]
        for size, span, step, margin in zip(x.shape[2:], self.spans, self.strides, pads):
            is_within(span - step + 1, size + sum(margin))  # Keeps open sizes from giving negative counts.
        return WindowAttributes(self.kernel, self.strides, pads, self.dilations)


_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _halves(total: Dim, auto_pad: str) -> tuple[Dim, Dim]:
    less = total // 2
    return (less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less)


def _require_groups(channels: Dim, groups: int, bias: Value | None, outputs: Dim) -> None:
    divided(channels, groups, f"{channels} channels do not make {groups} groups")
    if bias is not None:
        same_shape(bias.shape, (outputs,))


@lowers("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    kernel = same_shape(weight.shape[2:], tuple(kernel_shape) or weight.shape[2:])
    window = WindowAttributes.given(kernel, strides, pads, dilations).over(x, auto_pad)
    same(x.shape[1], weight.shape[1] * group, "the channels of the input and of the weight")
    _require_groups(weight.shape[0], group, bias, weight.shape[0])
    return convolve(x, weight, bias, window.strides, window.pads, window.dilations, group)


@lowers("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    choice("auto_pad", auto_pad or "NOTSET", _AUTO_PADS)
    window = WindowAttributes.given(weight.shape[2:], strides, () if auto_pad == "VALID" else pads, dilations)
    same(x.shape[1], weight.shape[0], "the channels of the input and of the weight")
    _require_groups(weight.shape[0], group, bias, weight.shape[1] * group)
    rank, cuts = x.ndim - 2, []
    for axis, (before, after) in enumerate(window.pads):
        size, step, extra = (
            x.shape[axis + 2],
            window.strides[axis],
            output_padding[axis] if output_padding else 0,
        )
        is_within(1, size)
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else size * step
            excess = (size - 1) * step + extra + window.spans[axis] - wanted
            before = _halves(maximum(excess, 0), auto_pad)[0]
            after = excess - before
        cuts.append((before, after - extra))
    return convolve_transposed(x, weight, bias, window.strides, cuts, window.dilations, group)


@lowers("MaxPool")
def max_pool(
    call: OperatorCall,
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> object:
    w = WindowAttributes.given(kernel_shape, strides, pads, dilations).over(x, auto_pad)
    pooled = pool_max(x, w.kernel, w.strides, w.pads, w.dilations, bool(ceil_mode), call.wants(1))
    if isinstance(pooled, Value):
        return pooled
    (best, positions), plane = pooled, x.shape[2:]
    if storage_order:
        column_major = call.g.arange(product(plane)).reshape(plane[::-1]).T
        positions = column_major.take(positions)
    planes = call.g.arange(product(x.shape[:2])).reshape(x.shape[:2])
    return best, positions + along(planes * product(plane), 0, x.ndim)


@lowers("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    w = WindowAttributes.given(kernel_shape, strides, pads, dilations).over(x, auto_pad)
    if ceil_mode and count_include_pad and max(w.dilations) > 1:
        whole, partial = (slide(x, w.kernel, w.strides, w.pads, w.dilations, mode) for mode in (False, True))
        if any(a.count != b.count for a, b in zip(whole, partial)):
            raise UnsupportedError(
                "count_include_pad with a dilated window that overhangs the padding is not supported: "
                "ONNX's reference counts the overhang, and onnxruntime does not"
            )
    return pool_average(x, w.kernel, w.strides, w.pads, w.dilations, bool(ceil_mode), bool(count_include_pad))


@lowers("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    w = WindowAttributes.given(kernel_shape, strides, pads, dilations).over(x, auto_pad)
    taps = unfold(x, slide(x, w.kernel, w.strides, w.pads, w.dilations, bool(ceil_mode)))
    return taps.vector_norm(p, list(range(x.ndim - 1, taps.ndim - 1))).movedim(-1, 1)


def _plane_axes(x: Value) -> list[int]:
    require(x.ndim > 2, f"{x.node.type} has no spatial axis")
    return list(range(2, x.ndim))


lower_all(
    {
        "GlobalAveragePool": lambda x: x.mean(_plane_axes(x), True),
        "GlobalMaxPool": lambda x: x.amax(_plane_axes(x), True),
        "GlobalLpPool": lambda x, *, p=2: x.vector_norm(p, _plane_axes(x), True),
    }
)


@lowers("MaxUnpool")
def max_unpool(
    x: Value,
    positions: Value,
    output_shape: list[Dim] | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    w = WindowAttributes.given(kernel_shape, strides, pads, ())
    plane = [(n - 1) * step + k - sum(m) for n, step, k, m in zip(x.shape[2:], w.strides, w.kernel, w.pads)]
    shape = as_shape(output_shape or [*x.shape[:2], *plane])
    same_shape(x.shape, positions.shape)
    zeros = x.builder.zeros(product(shape), dtype=x.dtype)
    return zeros.index_copy(0, positions.flatten(), x.flatten()).reshape(shape)


@lowers("Col2Im")
def columns_to_image(
    x: Value,
    image_shape: list[Dim],
    block_shape: list[int],
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    w = WindowAttributes.given(block_shape, strides, pads, dilations)
    padded = tuple(size + sum(margin) for size, margin in zip(as_shape(image_shape), w.pads, strict=True))
    plane = x.builder.arange(product(padded)).reshape(1, 1, *padded)
    windows = slide(plane, w.kernel, w.strides, [(0, 0)] * len(padded), w.dilations)
    taps, count = product(w.kernel), product([each.count for each in windows])
    batch, rows, columns = x.shape
    same(columns, count, "the counts of blocks")
    channels = divided(rows, taps, f"{rows} rows do not make blocks of {block_shape}")
    positions = unfold(plane, windows).reshape(count, taps).T.flatten()
    values = widened(x)
    image = x.builder.zeros(batch, channels, product(padded), dtype=values.dtype)
    image = image.index_add(2, positions, values.reshape(batch, channels, taps * count))
    crop = [-amount for margin in reversed(w.pads) for amount in margin]
    return image.to(x.dtype).unflatten(2, padded).pad(crop)
