"""Matrix products that tensor cores do not suit as they stand."""

from __future__ import annotations

import dataclasses

import torch

from tritonexec.compiler.legalise.nodes import (
    apply,
    cast,
    fold,
    move,
    pad_to,
    reshape,
    select,
    spread,
    views_behind,
)
from tritonexec.compiler.legalise.reductions import along_last, is_window, reduce
from tritonexec.ir.graph import Constant, Node
from tritonexec.ir.primitives import Matmul, Remap, Reshape
from tritonexec.ir.primitives.views import Packed
from tritonexec.ir.symbolic.expr import upper, variables
from tritonexec.ir.symbolic.indices import loop_index
from tritonexec.ir.types import HALVES, compute_dtype
from tritonexec.options import Target

MAX_GEMV_ROWS = 2
_MIN_SPLIT_DEPTH = 512


def matmul(node: Node, target: Target, feeds_reduction: bool) -> Node:
    a, b, *_ = node.inputs
    *_, rows, columns = node.type.shape
    on_tensor_cores = a.type.dtype in (*HALVES, torch.float32)
    if not on_tensor_cores or upper(rows) <= MAX_GEMV_ROWS or columns == 1 or b.type.shape[-2] in (0, 1):
        return _as_sums(node, target)
    parts = _depth_parts(node, target, feeds_reduction)
    return _split_depth(node, parts) if parts > 1 else _pack_channels(node)


def _finish(node: Node, total: Node) -> Node:
    for bias in node.inputs[2:]:
        total = apply("add", total, spread(cast(bias, total.type.dtype), -2, node.type.shape[-2]))
    return cast(total, node.type.dtype)


def _as_sums(node: Node, target: Target) -> Node:
    """A GEMV as a reduction; a depthwise convolution as a sum of shifted products."""
    a, b, *_ = node.inputs
    *_, rows, columns = node.type.shape
    depth, dtype = a.type.shape[-1], compute_dtype(a.type.dtype)
    left = spread(cast(_adopt(a, node), dtype), -2, columns)
    right = spread(cast(move(_adopt(b, node), -1, -2), dtype), -3, rows)
    if depth != 0 and is_window(a, depth):
        products = (
            apply("mul", select(left, -1, tap), select(right, -1, tap)) for tap in range(upper(depth))
        )
        return _finish(node, fold("add", products))
    return _finish(node, reduce(along_last("sum", apply("mul", left, right)), target))


def _adopt(x: Node, user: Node) -> Node:
    """`x` under the origin of its user, for new nodes to inherit."""
    return user.derive(Reshape(x.type.shape), x)


def _depth_parts(node: Node, target: Target, feeds_reduction: bool) -> int:
    """How many ways to split K. The parts' sum is free in a following norm, and else costs a launch."""
    depth = node.inputs[0].type.shape[-1]
    if node.type.rank != 2 or not isinstance(depth, int):
        return 1
    rows, columns = map(upper, node.type.shape)
    tiles = -(-rows // 64) * -(-columns // 64)
    if not feeds_reduction and (16 * tiles > target.sm_count or depth < 8192):
        return 1
    fitting = [
        parts for parts in range(1, 9) if depth % (128 * parts) == 0 and depth // parts >= _MIN_SPLIT_DEPTH
    ]
    return max((parts for parts in fitting if parts * tiles <= target.sm_count), default=1)


def _split_depth(node: Node, parts: int) -> Node:
    """The partial products are added in a fixed order, so the result is the same on every run."""
    assert isinstance(node.op, Matmul)
    a, b, *_ = node.inputs
    (rows, depth), columns = a.type.shape, b.type.shape[1]
    left = move(reshape(_adopt(a, node), (rows, parts, depth // parts)), 1, 0)
    right = reshape(_adopt(b, node), (parts, depth // parts, columns))
    partial = node.derive(dataclasses.replace(node.op, dtype=torch.float32), left, right)
    return _finish(node, fold("add", (select(partial, 0, part) for part in range(parts))))


def _pack_channels(node: Node) -> Node:
    """Gives a convolution of three channels a fourth, channels-last, so that a pixel is one aligned load."""
    a, b, *bias = node.inputs
    windows = next((view for view in views_behind(a) if not isinstance(view.op, Reshape)), None)
    weight = _constant_behind(b)
    if windows is None or not isinstance(windows.op, Remap) or weight is None or node.type.rank != 2:
        return node
    (image,), shape, index = windows.inputs, windows.op.shape, windows.op.index
    channel = loop_index(shape)[-1]
    others = [each for each in index if each != channel]
    if shape[-1] != 3 or len(others) != len(index) - 1 or any(channel in variables(each) for each in others):
        return node
    rows, depth = a.type.shape
    if image.type.shape[index.index(channel)] != 3 or not isinstance(depth, int) or depth % 3 or depth == 3:
        return node
    packed = pad_to(move(_adopt(image, node), index.index(channel), -1), -1, 4, 0)
    wider = (*shape[:-1], 4)
    patches = node.derive(Remap(wider, (*others, loop_index(wider)[-1])), node.derive(Packed(), packed))
    name, matrix = weight
    padded = torch.nn.functional.pad(matrix.T.reshape(-1, depth // 3, 3), (0, 1)).flatten(1).contiguous()
    weights = move(node.derive(Constant(f"{name} with 4 channels", padded)), 0, 1)
    return node.derive(node.op, reshape(patches, (rows, depth // 3 * 4)), weights, *bias)


def _constant_behind(x: Node) -> tuple[str, torch.Tensor] | None:
    """A name for `x` and its value, if it is a view of a constant."""
    views = list(views_behind(x))
    base = views[-1].inputs[0] if views else x
    if not isinstance(base.op, Constant) or any(
        variables(size) for view in views for size in view.type.shape
    ):
        return None
    tensor = base.op.tensor
    for view in reversed(views):
        tensor = view.op.evaluate(tensor)
    return f"{base.op.name} as {[view.op for view in views]}", tensor
