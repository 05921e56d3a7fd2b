"""Finds or makes the instance that runs a program on given tensors."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from tritonexec.errors import BindingError, Error
from tritonexec.plan import Layout, Plan
from tritonexec.runtime.compiled import Compiled, is_family
from tritonexec.runtime.instance import Instance
from tritonexec.runtime.layouts import DENSE, layout_of
from tritonexec.runtime.loaded import LoadedPlan
from tritonexec.runtime.shapes import Shape, concrete, solve_sizes
from tritonexec.runtime.storage import Storage
from tritonexec.runtime.tensors import BoundTensor

MAX_PLANS = 32
MAX_INSTANCES = 64


@dataclass(frozen=True)
class Sized:
    """A program at the sizes of one call."""

    program: Compiled
    sizes: dict[str, int]
    input_shapes: Sequence[Shape]
    output_shapes: Sequence[Shape]


class Engine:
    """Keeps the plans and the sizes that were used last."""

    def __init__(self, program: Compiled, storage: Storage) -> None:
        self.program, self.storage = program, storage
        self._plans: OrderedDict[Plan, LoadedPlan] = OrderedDict()
        self._instances: OrderedDict[Hashable, Instance] = OrderedDict()

    def size(self, inputs: Sequence[torch.Tensor | Shape]) -> Sized:
        program = self.program
        shapes = [tuple(each.shape) if isinstance(each, torch.Tensor) else each for each in inputs]
        if is_family(program):
            solve_sizes(program.inputs, shapes, complete=False)
            program = program.specialised([self._stand_in(*each) for each in enumerate(inputs)])
        sizes = solve_sizes(program.inputs, shapes)
        program.check_sizes(sizes)
        results = [concrete(port.type.shape, sizes) for port in program.outputs]
        for port, shape in zip(program.outputs, results):
            if min(shape, default=0) < 0:
                raise BindingError(f"the sizes {sizes} are too small: output {port.name!r} is {port.type}")
        return Sized(program, sizes, shapes, results)

    def instance_for(
        self, sized: Sized, inputs: Sequence[torch.Tensor], outputs: Sequence[BoundTensor | None]
    ) -> Instance:
        """An output that is None will be dense."""
        for port, shape, output in zip(sized.program.outputs, sized.output_shapes, outputs):
            if output is not None:
                output.check_exactly(shape, port.type.dtype)
                output.check_device(port.device)
        written = tuple(DENSE if each is None else layout_of(each.tensor) for each in outputs)
        return self.instance(sized, tuple(map(layout_of, inputs)), written)

    def instance(self, sized: Sized, inputs: tuple[Layout, ...], outputs: tuple[Layout, ...]) -> Instance:
        program, key = sized.program, (sized.program, *sized.input_shapes, inputs, outputs)
        if key in self._instances:
            self._instances.move_to_end(key)
            return self._instances[key]
        loaded = self.load(program.plan_for(sized.sizes, inputs, outputs), program)
        if not self.storage.fits(loaded.plan.arena_sizes):
            self._release(len(self._instances))
            self.storage.grow(loaded.plan.arena_sizes)
        self._release(len(self._instances) + 1 - MAX_INSTANCES)
        dtypes = [port.type.dtype for port in (*program.inputs, *program.outputs)]
        ports = list(zip((*sized.input_shapes, *sized.output_shapes), dtypes, (*inputs, *outputs)))
        instance = self._instances[key] = Instance(loaded, sized.sizes, ports, self.storage)
        return instance

    def load(self, plan: Plan, program: Compiled) -> LoadedPlan:
        if plan not in self._plans:
            with self.storage.loading():
                self._plans[plan] = LoadedPlan(plan, program, self.storage)
            if len(self._plans) > MAX_PLANS:
                _, oldest = self._plans.popitem(last=False)
                for key in [key for key, instance in self._instances.items() if instance.loaded is oldest]:
                    self._instances.pop(key).release()
                self.storage.retire(oldest)
        self._plans.move_to_end(plan)
        return self._plans[plan]

    def close(self, *in_use: object) -> None:
        """Waits until nothing that the executor owns, or has `in_use`, is needed by queued work."""
        with contextlib.suppress(Error):  # A failed context runs nothing more.
            self.storage.wait()

    def _release(self, count: int) -> None:
        for _ in range(count):
            oldest = next(iter(self._instances))
            self._instances[oldest].release()
            del self._instances[oldest]

    def _stand_in(self, position: int, given: torch.Tensor | Shape) -> torch.Tensor:
        if isinstance(given, torch.Tensor):
            return given
        port = self.program.inputs[position]
        if position in self.program.value_inputs:
            raise BindingError(f"input {port.name!r} decides the shapes: expected its value, got a shape")
        return torch.zeros((), dtype=port.type.dtype, device="cpu").expand(given)
