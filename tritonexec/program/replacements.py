"""Matches a state dict against a program's weights, and checks all of it before anything changes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tritonexec.errors import BindingError, UnsupportedError
from tritonexec.ir.graph import WeightNames
from tritonexec.ir.types import TensorType
from tritonexec.runtime.tensors import adopt, describe, duplicate
from tritonexec.utils.compat import inner_tensors


def match_weights(
    params: Mapping[str, Any], types: Mapping[str, TensorType], names: WeightNames
) -> tuple[dict[str, torch.Tensor], bool]:
    """The new weights on the host, by the program's names; and whether any name was one of the source's."""
    weights: dict[str, torch.Tensor] = {}
    given_as: dict[str, str] = {}
    for name, value in _unwrapped(params):
        own = names.aliases.get(name, name)
        if own in names.baked:
            baked, given_as[own] = names.baked[own], name
            if not _converted(name, value, TensorType(tuple(baked.shape), baked.dtype)).equal(baked):
                raise UnsupportedError(
                    f"the values of {name!r} have shaped the graph, so they cannot change: compile again"
                )
        elif own in types:
            tensor = _converted(name, value, types[own])
            if not _is_same(weights.setdefault(own, tensor), tensor):
                raise BindingError(
                    f"{given_as[own]!r} and {name!r} are one tied weight, but got different values"
                )
            given_as[own] = name
    return weights, bool(given_as)


def _unwrapped(params: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in params.items():
        if inner := inner_tensors(value):
            yield from _unwrapped({f"{name}.{key}": each for key, each in inner.items()})
        else:
            yield name, value


def _converted(name: str, value: Any, kind: TensorType) -> torch.Tensor:
    """Any float type will do for another, as in `load_state_dict`."""
    if torch.is_tensor(value) and value.is_complex():
        value = torch.view_as_real(value.detach().resolve_conj())
    tensor = adopt(value, f"weight {name!r}", kind.dtype).tensor
    are_floats = all(x.is_floating_point and x.itemsize > 1 for x in (tensor.dtype, kind.dtype))
    if tensor.shape != kind.shape or not (tensor.dtype == kind.dtype or are_floats):
        raise BindingError(f"weight {name!r}: expected {kind}, got {describe(tensor)}")
    return (tensor if tensor.is_cpu else duplicate(tensor, "cpu")).to(kind.dtype)


def _is_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or a.is_set_to(b) or bool(((a == b) | ((a != a) & (b != b))).all())
