"""The programs of a family's members."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tritonexec.errors import UnsupportedError
from tritonexec.ir.family import GraphFamily, Member, Source, fallback_member
from tritonexec.ir.graph import Graph, WeightNames
from tritonexec.ir.types import TensorType
from tritonexec.options import Options
from tritonexec.program.program import Program, SizeChoices
from tritonexec.program.replacements import match_weights
from tritonexec.program.staged import program_of
from tritonexec.utils.host import on_host
from tritonexec.utils.lru import LruCache
from tritonexec.utils.reporting import only_our_errors

MAX_DERIVED = 32


class Cases:
    """Keeps the members that were built ahead or loaded, and those of the others that were used last."""

    def __init__(self, family: GraphFamily, options: Options) -> None:
        self.family, self._options = family, options
        # Whether every case that was asked for is built, so that a saved file need not hold the model.
        self.is_complete = False
        self._kept: dict[Graph, Program] = {}
        self._derived: LruCache[Graph, Program] = LruCache(MAX_DERIVED)

    def items(self) -> list[tuple[Graph, Program]]:
        return [*self._kept.items(), *self._derived.items()]

    def keep(self, member: Member, program: Program) -> None:
        self._kept = {**self._kept, (signature := member.signature()): program}
        self.family = dataclasses.replace(self.family, known=(*self.family.known, signature))

    def program_for(self, member: Graph) -> Program:
        return self._kept.get(member) or self._derived.get_or_make(
            member, lambda: program_of(member, self._options)
        )

    def fallback_for(self, first: Program, tensors: Sequence[torch.Tensor]) -> Program:
        """The program for a call, where these are the cases that the graph of `first` leaves out."""
        member = fallback_member(first.graph, self.family, tensors)
        return first if member is None else self.program_for(member)

    def prebuild_beside(self, first: Program, sizes: SizeChoices) -> None:
        first.prebuild_own(sizes) if first.has_sizes(sizes) else self.prebuild(sizes)

    @only_our_errors("building")
    @on_host()
    def prebuild(self, sizes: SizeChoices) -> None:
        members, missing = self.family.members_for(sizes)
        if sizes and (missing or not members):
            raise UnsupportedError(missing or f"the model cannot run at the sizes {sizes}")
        for member, dynamic in members:
            program = program_of(member, self._options)
            program.prebuild(dynamic) if sizes else program.prebuild_usual()
            self.keep(member, program)
        self.is_complete = missing is None

    def with_params(self, params: Mapping[str, Any], first: Program) -> tuple[Cases, bool]:
        """`first` has the new weights already."""
        derive, found = self.family.derive, False
        if isinstance(derive, Source):
            types = {name: TensorType(tuple(x.shape), x.dtype) for name, x in derive.weights().items()}
            weights, found = match_weights(params, types, WeightNames())
            derive = derive.with_weights({name: each.clone() for name, each in weights.items()})
        twin = Cases(dataclasses.replace(self.family, derive=derive, known=()), self._options)
        twin.is_complete = self.is_complete
        for member, program in self.items():
            if isinstance(member, Member):
                program, found_there = program.with_params(params)
                twin.keep(member, program)
                found = found or found_there
        return twin, found
