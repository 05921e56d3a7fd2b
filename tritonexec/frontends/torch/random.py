"""Torch's random ops, in terms of the builder's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tritonexec.builder import Value
from tritonexec.ir.types import compute_dtype

aten = torch.ops.aten

OWN_GENERATOR = "a compiled graph cannot draw from a torch.Generator: leave it out, and use `ex.seed`"


def _integers(like: Value, *bounds: Any) -> Value:
    low, high = (0, *bounds)[-2:]
    if isinstance(high, Value):
        return (like.builder.randint(0, 1 << 63, like.shape) % high).to(like.dtype)
    return like.builder.randint(low, high, like.shape, like.dtype)


def _random(like: Value, _: Value, *bounds: Any, **__: Any) -> Value:
    """With no upper bound, it takes every integer that the dtype holds exactly."""
    low, high = (0, *bounds)[-2:] if bounds else (0, None)
    if high is None and like.dtype.is_floating_point:
        high = int(2 / torch.finfo(like.dtype).eps) + 1
    elif high is None:
        high = 2 if like.dtype == torch.bool else torch.iinfo(like.dtype).max + 1
    return _integers(like, low, high)


def _uniform(like: Value, low: float = 0.0, high: float = 1.0) -> Value:
    value = (like.rand_like(compute_dtype(like.dtype)) * (high - low) + low).to(like.dtype)
    return value.where(value < like.full_like(high), low)  # Rounding must not reach the open end.


def _normal(like: Value, mean: Any = 0.0, std: Any = 1.0, *_: Any, **__: Any) -> Value:
    return like.randn_like(compute_dtype(like.dtype)) * std + mean


# As in `table.TYPED_RULES`, the first argument has the shape and the dtype of the result.
TYPED_RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda like, *_, **__: like.rand_like()),
    **dict.fromkeys(("randn", "randn_like"), lambda like, *_, **__: like.randn_like()),
    "normal": _normal,
    "normal_functional": lambda like, _, *args, **kwargs: _normal(like, *args, **kwargs),
    "prims::normal": lambda like, _, *, mean, std, **__: _normal(like, mean, std),
    "randint": lambda like, *args, **_: _integers(like, *args[:-1]),
    "randint_like": lambda like, _, *bounds, **__: _integers(like, *bounds),
    "random": _random,
    "randperm": lambda like, n, **_: like.builder.randperm(n),
    "uniform": lambda like, _, *bounds, **__: _uniform(like, *bounds),
    "prims::uniform": lambda like, _, *, low, high, **__: _uniform(like, low, high),
    "bernoulli": lambda like, x, *p, **_: x.bernoulli(*p),
    "multinomial": lambda like, x, *args, **_: x.multinomial(*args),
    "exponential": lambda like, x, *rate, **_: x.exponential(*rate),
}


def require_probabilities(x: Value) -> tuple[Value, str]:
    """The check that torch makes of `multinomial`'s operand, and its message."""
    is_valid = ((x >= 0) & x.isfinite()).all(-1) & (x > 0).any(-1)
    return is_valid.all(), "multinomial needs finite probabilities, none negative and not all 0"


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "normal_": lambda x, *args, **_: x.copy_(aten.normal_functional(x, *args)),
    "bernoulli_": lambda x, p=0.5, **_: x.copy_(aten.bernoulli(x, p)),
}
