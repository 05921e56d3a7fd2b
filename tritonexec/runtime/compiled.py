"""What the runtime asks of a compiled program."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from tritonexec.ir.signature import CallSignature
from tritonexec.options import Options
from tritonexec.pipeline import Pipeline
from tritonexec.plan import Layout, Plan, Port


class Compiled(Protocol):
    """Supplies plans. If its graph depends on the inputs, `outputs` is empty until it is `specialised`."""

    @property
    def options(self) -> Options: ...

    @property
    def inputs(self) -> Sequence[Port]: ...

    @property
    def declared_inputs(self) -> Sequence[Port]:
        """`inputs` itself, or looser types if `specialised` also serves calls that `inputs` do not fit."""

    @property
    def outputs(self) -> Sequence[Port]: ...

    @property
    def output_names(self) -> Sequence[str]: ...

    @property
    def states(self) -> Mapping[str, tuple[torch.Tensor, str]]:
        """Each state's first value and its device."""

    @property
    def calling(self) -> CallSignature | None: ...

    @property
    def value_inputs(self) -> Sequence[int]:
        """The positions of the inputs whose values, and not only whose shapes, decide the graph."""

    @property
    def pipeline(self) -> Pipeline | None:
        """Where values decide sizes or control flow: the stages, which are programs that have plans."""

    @property
    def plan(self) -> Plan: ...

    @property
    def plans(self) -> Sequence[Plan]: ...

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        """Raises `BindingError` for sizes that the graph cannot take."""

    def plan_for(
        self, sizes: Mapping[str, int], inputs: tuple[Layout, ...], outputs: tuple[Layout, ...]
    ) -> Plan: ...

    def specialised(self, tensors: Sequence[torch.Tensor]) -> Compiled: ...


def is_family(program: Compiled) -> bool:
    """Whether `program` must be specialised on its inputs before it has plans."""
    return len(program.outputs) != len(program.output_names)
