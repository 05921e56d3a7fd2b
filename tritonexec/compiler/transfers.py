"""The ops that placement adds: copies between devices, and the ops that run on the host beside a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from tritonexec.ir.graph import Graph, Origin
from tritonexec.ir.primitives.checks import static
from tritonexec.ir.primitives.opaque import Opaque
from tritonexec.ir.primitives.reference import evaluate
from tritonexec.ir.specialise import with_sizes
from tritonexec.ir.symbolic.expr import Dim
from tritonexec.ir.types import TensorType
from tritonexec.plan import Buffer, Copy, HostCall, Step
from tritonexec.utils.host import is_host
from tritonexec.utils.lru import LruCache

Buffers = tuple[Buffer, ...]


@dataclass(frozen=True)
class Transfer(Opaque):
    """The operand's value, on the device `to`."""

    to: str

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return operands[0]

    def step(self, operands: Buffers, results: Buffers, device: str, origins: tuple[Origin, ...]) -> Step:
        """A copy between a GPU and the host is the GPU's work, whichever way it goes."""
        source = operands[0].device
        worker = source if is_host(device) and not is_host(source) else device
        return Copy(device=worker, reads=operands, writes=results, origins=origins)


class HostProgram:
    """A piece of a graph that torch evaluates. `serial` tells it from the graph's other pieces."""

    def __init__(self, graph: Graph, serial: int) -> None:
        self.graph, self.serial = graph, serial
        self._sized: LruCache[frozenset[tuple[str, int]], Graph] = LruCache(16)

    def __call__(self, operands: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> Sequence[torch.Tensor]:
        graph = self._sized.get_or_make(frozenset(sizes.items()), lambda: with_sizes(self.graph, sizes))
        return evaluate(graph, operands, sizes={})

    @property
    def origins(self) -> tuple[Origin, ...]:
        return tuple(dict.fromkeys(node.origin for node in self.graph.nodes[len(self.graph.inputs) :]))

    def __repr__(self) -> str:
        return f"host_{self.serial}"


@dataclass(frozen=True)
class OnHost(Opaque):
    """A region of ops on the host, between two GPU steps. It runs at torch's speed, not the interpreter's."""

    function: HostProgram
    types: tuple[TensorType, ...]
    # The whole graph's symbols by name. Specialising the graph replaces them with their values.
    sizes: tuple[tuple[str, Dim], ...] = field(repr=False)

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.types

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return self.function(operands, {name: static([size])[0] for name, size in self.sizes})[self.result]

    def step(self, operands: Buffers, results: Buffers, device: str, origins: tuple[Origin, ...]) -> Step:
        return HostCall(
            device=device,
            reads=operands,
            writes=results,
            origins=self.function.origins,
            function=self.function,
        )
