"""Complex tensors inside a traced program. Each is two real ones, so no graph has a complex type."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from tritonexec.builder import Value
from tritonexec.frontends.torch.aliasing import Alias, AliasGroup
from tritonexec.frontends.torch.complex_ops import Complex, definition_for
from tritonexec.frontends.torch.decomposition import Decomposer, leaves, map_leaves, name_of
from tritonexec.frontends.torch.table import Refusal
from tritonexec.utils.compat import OpOverload

if TYPE_CHECKING:
    from tritonexec.frontends.torch.lowering import AtenLowering


@dataclass(eq=False)
class ComplexAlias(Alias):
    parts: tuple[Alias, Alias] = field(kw_only=True)

    @staticmethod
    def of(traced: torch.Tensor, real: Alias, imaginary: Alias) -> ComplexAlias:
        return ComplexAlias(traced, real.storage, real.follows_input, parts=(real, imaginary))

    def read(self) -> Value:
        raise Refusal("it does not take complex numbers")

    def write(self, value: Value) -> None:
        self.read()


class _Pairs(AliasGroup):
    """The storage of `view_as_real`: reading stacks the parts, and writing sets both."""

    def __init__(self, parts: tuple[Alias, Alias]) -> None:
        self._parts = parts
        self._seen: tuple[Value, ...] = ()  # What the parts were, and what this held then.

    @property  # type: ignore[override]
    def value(self) -> Value:
        real, imaginary = (each.read() for each in self._parts)
        if not self._seen or self._seen[0] is not real or self._seen[1] is not imaginary:
            self._seen = real, imaginary, real.builder.stack([real, imaginary], -1)
        return self._seen[2]

    @value.setter
    def value(self, new: Value) -> None:
        for position, part in enumerate(self._parts):
            part.write(new.select(-1, position))


class _OnParts(Decomposer):
    """Runs a definition that takes and gives `Complex` pairs."""

    def run(self, definition: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def pair(x: Any) -> Any:
            return Complex(*(self._fake(part) for part in x.parts)) if isinstance(x, ComplexAlias) else x

        def alias(x: Any) -> Any:
            if not isinstance(x, Complex):
                return x
            real, imaginary = self._alias(x.real), self._alias(x.imag)
            return ComplexAlias.of(real.traced, real, imaginary)

        return map_leaves(super().run(definition, *map_leaves((args, kwargs), pair)), alias)


def are_among(*trees: Any) -> bool:
    found = leaves(trees, (complex, ComplexAlias, torch.Tensor))
    return any(not torch.is_tensor(each) or each.is_complex() for each in found)


def lower(lowering: AtenLowering, op: OpOverload, args: Any, kwargs: Any, traced: Any) -> Any:
    name = name_of(op)
    if name == "view_as_complex":
        return from_pairs(args[0], traced)
    if name == "view_as_real":
        return Alias(traced, _Pairs(args[0].parts), args[0].follows_input)
    if name in ("conj", "_conj"):
        real, imaginary = args[0].parts
        negated = Alias(
            fake_part(traced), imaginary.storage, imaginary.follows_input, imaginary, Value.__neg__
        )
        return ComplexAlias.of(traced, real, negated)
    if definition := definition_for(op, traced):
        return lowering.decompose(op, args, kwargs, traced, definition, _OnParts)
    return lowering.decompose(op, args, kwargs, traced)


def from_pairs(pairs: Alias, traced: torch.Tensor) -> ComplexAlias:
    def part(position: int) -> Alias:
        return Alias(
            fake_part(traced), pairs.storage, pairs.follows_input, pairs, lambda x: x.select(-1, position)
        )

    return ComplexAlias.of(traced, part(0), part(1))


def fake_part(traced: Any) -> torch.Tensor:
    with traced.fake_mode:
        return traced.new_empty_strided(traced.shape, traced.stride(), dtype=traced.dtype.to_real())


def fake_pairs(traced: Any) -> torch.Tensor:
    with traced.fake_mode:
        return traced.new_empty((*traced.shape, 2), dtype=traced.dtype.to_real())
