"""Normalisations. Statistics are taken in float32 at least, whatever `stash_type` allows."""

from __future__ import annotations

import torch

from tritonexec.builder import Value
from tritonexec.builder.norms import standardise
from tritonexec.builder.operands import floating
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx.lowering import OperatorCall, axis_of, compatible, lowers
from tritonexec.frontends.onnx.open_sizes import divided, same_shape
from tritonexec.frontends.onnx.tensors import dtype_of
from tritonexec.ir.primitives.checks import require


def _in_stash_type(x: Value, stash_type: int) -> Value:
    return floating(x.to(torch.float64) if dtype_of(stash_type) == torch.float64 else x)


def _affine(x: Value, scale: Value, bias: Value | None) -> Value:
    x, scale = compatible(x, scale.to(x.dtype))
    if bias is None:
        return x * scale
    compatible(x, bias)
    return x * scale + bias.to(x.dtype)


def _require_channels(x: Value, *parameters: Value) -> None:
    require(x.ndim >= 2, f"{x.node.type} has no channels")
    for each in parameters:
        same_shape(each.shape, x.shape[1:2])


@lowers("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    normal, *statistics = standardise(
        _in_stash_type(x, stash_type), range(axis_of(axis, x.ndim), x.ndim), epsilon
    )
    return _affine(normal, scale, bias).to(x.dtype), *(each.to(dtype_of(stash_type)) for each in statistics)


@lowers("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    normal = _in_stash_type(x, stash_type).rms_norm(x.shape[axis_of(axis, x.ndim) :], None, epsilon)
    return _affine(normal, scale, None).to(scale.dtype)


@lowers("GroupNormalization")
def group_norm(
    call: OperatorCall,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    width = divided(x.shape[1], num_groups, f"{x.shape[1]} channels do not make {num_groups} groups")
    if call.opset < 21 and scale.shape == (num_groups,):  # Before opset 21, one for each group.
        scale, bias = scale.repeat_interleave(width), bias.repeat_interleave(width)
    _require_channels(x, scale, bias)
    return x.group_norm(num_groups, scale, bias, epsilon)


@lowers("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    _require_channels(x, scale, bias)
    return x.instance_norm(weight=scale, bias=bias, eps=epsilon)


@lowers("BatchNormalization")
def batch_norm(
    call: OperatorCall,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Value | tuple[Value, ...]:
    if not training_mode and any(call.outputs[1:]):
        raise UnsupportedError(
            "its outputs for training are supported only with training_mode, from opset 14"
        )
    flat = x.unsqueeze(1) if x.ndim == 1 else x if spatial else x.flatten(1)
    scale, bias, mean, variance = (each.flatten() for each in (scale, bias, mean, variance))
    _require_channels(flat, scale, bias, mean, variance)
    if not training_mode:
        return flat.batch_norm(mean, variance, scale, bias, eps=epsilon).reshape(x.shape)
    batch_variance, batch_mean = floating(flat).var_mean([0, *range(2, flat.ndim)], correction=0)
    running = [
        (old * momentum + new * (1 - momentum)).to(old.dtype)
        for old, new in ((mean, batch_mean), (variance, batch_variance))
    ]
    return flat.batch_norm(batch_mean, batch_variance, scale, bias, eps=epsilon).reshape(x.shape), *running


@lowers("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide = floating(x)
    length = wide.vector_norm(p, axis_of(axis, x.ndim), True)
    return (wide / length).where(length != 0, 0).to(x.dtype)


@lowers("LRN")
def local_response_norm(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(size > 0, f"its size must be positive, got {size}")
    wide = floating(x)
    squares = (wide * wide).movedim(1, -1).pad(((size - 1) // 2, size // 2))
    total = squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)
    return (wide / (total * (alpha / size) + bias).pow(beta)).to(x.dtype)
