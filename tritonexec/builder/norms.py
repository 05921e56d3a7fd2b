"""Softmax and the normalisations.

Within one op every reduction has the same operand shape and axes, which makes the op one kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonexec.builder.core import Value, op
from tritonexec.builder.operands import floating
from tritonexec.builder.reductions import Dims
from tritonexec.errors import GraphError, UnsupportedError
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.expr import Dim, Index


@op
def softmax(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    x = x.to(dtype or x.dtype)
    powers = _shifted(x, dim).exp()
    return (powers / powers.sum(dim, keepdim=True)).to(x.dtype)


@op
def log_softmax(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    x = x.to(dtype or x.dtype)
    shifted = _shifted(x, dim)
    return (shifted - shifted.exp().sum(dim, keepdim=True).log()).to(x.dtype)


@op
def safe_softmax(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    """Softmax that gives zeros, and not NaN, for a row that is all -inf."""
    weights = softmax(x, dim, dtype)
    masked = floating(x.to(weights.dtype)).amax(dim, keepdim=True) == -torch.inf
    return weights.masked_fill(masked, 0)


def _shifted(x: Value, dim: int) -> Value:
    x = floating(x)
    return x - x.amax(dim, keepdim=True)


@op
def normalize(x: Value, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Value:
    return x / x.vector_norm(p, dim, keepdim=True).clamp(min=eps)


def standardise(x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    """`x` with mean 0 and variance 1 over `axes`, the mean, and 1 / deviation, in float32 at least."""
    x = floating(x)
    centre = x.mean(axes, keepdim=True)
    centred = x - centre
    scale = ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()
    return centred * scale, centre, scale


def _parameter(parameter: Value, like: Value, given: Index, shape: Index) -> Value:
    """A parameter of shape `given`, in the dtype of `like`, reshaped so that it broadcasts."""
    require(
        parameter.shape == given, f"expected a parameter of shape {list(given)}, got {parameter.node.type}"
    )
    return parameter.to(like.dtype).reshape(shape)


def _affine(x: Value, weight: Value | None, bias: Value | None, given: Index, shape: Index) -> Value:
    if weight is not None:
        x = x * _parameter(weight, x, given, shape)
    return x if bias is None else x + _parameter(bias, x, given, shape)


def _trailing(x: Value, normalized_shape: Dim | Sequence[Dim]) -> tuple[Index, list[int]]:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    require(shape and x.shape[-len(shape) :] == shape, f"{list(x.shape)} does not end in {list(shape)}")
    return shape, list(range(x.ndim - len(shape), x.ndim))


@op
def native_layer_norm(
    x: Value,
    normalized_shape: Dim | Sequence[Dim],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> tuple[Value, Value, Value]:
    """The layer norm, with each row's mean and 1 / deviation, which for half types are float32."""
    shape, axes = _trailing(x, normalized_shape)
    normal, centre, scale = standardise(x, axes, eps)
    return _affine(normal, weight, bias, shape, shape).to(x.dtype), centre, scale


@op
def layer_norm(
    x: Value,
    normalized_shape: Dim | Sequence[Dim],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    return native_layer_norm(x, normalized_shape, weight, bias, eps)[0]


@op
def rms_norm(
    x: Value, normalized_shape: Dim | Sequence[Dim], weight: Value | None = None, eps: float | None = None
) -> Value:
    shape, axes = _trailing(x, normalized_shape)
    wide = floating(x)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    normal = wide * ((wide * wide).mean(axes, keepdim=True) + eps).rsqrt()
    return _affine(normal, weight, None, shape, shape).to(x.dtype)


def _channels(x: Value) -> Dim:
    require(x.ndim >= 2, f"{list(x.shape)} has no axis of channels")
    return x.shape[1]


@op
def group_norm(
    x: Value, num_groups: Dim, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    channels = _channels(x)
    divides = num_groups != 0 and channels % num_groups == 0
    require(divides, f"{channels} channels do not make {num_groups} groups")
    groups = (num_groups, channels // num_groups)
    grouped = x.reshape((x.shape[0], *groups, *x.shape[2:]))
    normal, _, _ = standardise(grouped, range(2, grouped.ndim), eps)
    result = _affine(normal, weight, bias, (channels,), groups + (1,) * (x.ndim - 2))
    return result.to(x.dtype).reshape(x.shape)


def _normalise_channels(
    x: Value,
    axes: Sequence[int] | None,
    running: tuple[Value | None, Value | None],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> Value:
    """Normalises by the statistics of `x` over `axes`, or with none, by the running statistics."""
    given = (_channels(x),)
    shape = given + (1,) * (x.ndim - 2)
    centre, variance = running
    if axes is not None:
        if centre is not None or variance is not None:
            raise UnsupportedError("updating running statistics is for training: call eval() on the module")
        return _affine(standardise(x, axes, eps)[0], weight, bias, given, shape).to(x.dtype)
    if centre is None or variance is None:
        raise GraphError("a norm needs either running statistics or those of its input")
    wide = floating(x)
    # One scale and one shift for each channel: constants that fold into the convolution before them.
    scale = _affine((_parameter(variance, wide, given, shape) + eps).rsqrt(), weight, None, given, shape)
    shift = _affine(-_parameter(centre, wide, given, shape) * scale, None, bias, given, shape)
    return (wide * scale + shift).to(x.dtype)


@op
def batch_norm(
    x: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    axes = [0, *range(2, x.ndim)] if training else None
    return _normalise_channels(x, axes, (running_mean, running_var), weight, bias, eps)


@op
def instance_norm(
    x: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    require(x.ndim >= 3, f"{list(x.shape)} has no spatial axis")
    axes = range(2, x.ndim) if use_input_stats else None
    return _normalise_channels(x, axes, (running_mean, running_var), weight, bias, eps)
