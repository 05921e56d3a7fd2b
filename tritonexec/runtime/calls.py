"""Calls such as `ex(x)`, which pass their own tensors and neither use nor change the bindings."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tritonexec.errors import BindingError
from tritonexec.runtime.engine import MAX_INSTANCES, Engine
from tritonexec.runtime.instance import Instance
from tritonexec.runtime.names import Names
from tritonexec.runtime.tensors import BoundTensor, adopt, duplicate, signature
from tritonexec.utils.compat import tensor_guard
from tritonexec.utils.lru import LruCache

MAX_FAST_PATHS = 2 * MAX_INSTANCES  # With `out` and without.


@dataclass(slots=True)
class FastPath:
    """The setup of an earlier call that copied nothing, for later calls whose tensors pass `guard`."""

    instance: Instance
    allocators: Sequence[Callable[[], torch.Tensor]]
    count: int
    guard: Callable[..., bool]


class Calls:
    """The slow path of a call. It records a `FastPath`, which `BaseExecutor.__call__` tries first."""

    def __init__(self, engine: Engine, inputs: Names, outputs: Names) -> None:
        self._engine, self._inputs, self._outputs = engine, inputs, outputs
        self._fast_paths: LruCache[Hashable, FastPath] = LruCache(MAX_FAST_PATHS)
        self.last: FastPath | None = None

    def by_position(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The graph's inputs in order, from arguments given by position and by name."""
        names = self._inputs
        if len(args) > len(names):
            raise BindingError(f"expected {len(names)} inputs, {names}, got {len(args)}")
        given = dict(enumerate(args))
        for name, value in kwargs.items():
            if (position := names.position(name)) in given:
                raise BindingError(f"{names.labels[position]} was given twice")
            given[position] = value
        if missing := [label for position, label in enumerate(names.labels) if position not in given]:
            raise BindingError(f"missing {', '.join(missing)}; the inputs are {names}")
        return [given[position] for position in range(len(names))]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        calling = self._engine.program.calling
        return self.by_position(args, kwargs) if calling is None else calling.flatten(args, kwargs)

    def find(self, given: Sequence[Any]) -> FastPath | None:
        fast_path = self._fast_paths.get(signature(given))
        if fast_path is not None and fast_path is self.last:
            # Its guard failed on something that does not matter here, such as grad mode.
            fast_path.guard = tensor_guard(given)
        self.last = fast_path
        return fast_path

    def run(self, args: Sequence[Any], out: Sequence[Any] | None) -> tuple[Instance, list[torch.Tensor]]:
        engine, storage = self._engine, self._engine.storage
        storage.join()
        inputs = [self._input(position, value) for position, value in enumerate(args)]
        outputs = [self._output(*each) for each in enumerate(out or [None] * len(self._outputs))]
        sized = engine.size([each.tensor for each in inputs])
        placed = [_on_device(each, port.device) for each, port in zip(inputs, sized.program.inputs)]
        placed += sized.extra_inputs
        outputs = [sized.fitted(*each) for each in enumerate(outputs)]
        instance, allocators = engine.instance_for(sized, placed, outputs), sized.allocators()
        results = [
            allocate() if each is None else _result(each) for each, allocate in zip(outputs, allocators)
        ]
        tensors = (*placed, *results, *storage.states.values())
        instance.bind_or_raise(tensors)
        borrowed = [each for each in (*inputs, *outputs) if each and each.is_borrowed]
        if instance.launch(tensors):
            storage.keep_alive(*instance.resources, *borrowed, *sized.extra_inputs)
        storage.retire(*borrowed)

        copied = [at for at, each in enumerate(inputs) if each.obstacle or placed[at] is not each.tensor]
        for position in copied:
            if sized.program.inputs[position].mutated:
                inputs[position].assign(placed[position])
        if not copied and not engine.program.value_inputs and sized.earlier is None:
            self._remember((*args, *(out or ())), instance, allocators)
        return instance, results

    def _input(self, position: int, value: Any) -> BoundTensor:
        port = self._engine.program.declared_inputs[position]
        given = adopt(value, self._inputs.labels[position], port.type.dtype)
        given.check_input(port)
        if port.mutated:
            given.check_writable()
        return given

    def _output(self, position: int, value: Any) -> BoundTensor | None:
        if value is None:
            return None
        given = adopt(value, self._outputs.labels[position])
        given.check_in_place()
        given.check_writable()
        return given

    def _remember(
        self, given: Sequence[Any], instance: Instance, allocators: Sequence[Callable[[], torch.Tensor]]
    ) -> None:
        if (key := signature(given)) is not None:
            fast_path = FastPath(instance, allocators, len(given), tensor_guard(given))
            self.last = self._fast_paths.put(key, fast_path)


def _on_device(given: BoundTensor, device: str) -> torch.Tensor:
    return given.tensor if given.lies_on(device) else duplicate(given.tensor, device)


def _result(given: BoundTensor) -> torch.Tensor:
    return given.value if isinstance(given.value, torch.Tensor) else given.tensor
