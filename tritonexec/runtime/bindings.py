"""The tensors that `run` uses: the caller's where they are bound, and else the executor's own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tritonexec.backends import cuda_torch
from tritonexec.errors import BindingError
from tritonexec.plan import Port
from tritonexec.runtime.engine import Engine, Sized
from tritonexec.runtime.instance import Instance
from tritonexec.runtime.names import Key, Names
from tritonexec.runtime.shapes import Shape, solve_sizes
from tritonexec.runtime.tensors import Given, adopt


@dataclass(frozen=True)
class Slot:
    given: Given
    address: int  # Where `watched` lay when it was checked.
    key: Key | None = None  # What the caller bound it by. None for the executor's own storage.
    is_parameter: bool = False

    @staticmethod
    def of(given: Given, key: Key | None = None, is_parameter: bool = False) -> Slot:
        return Slot(given, given.tensor.data_ptr(), key, is_parameter)

    @property
    def watched(self) -> torch.Tensor:
        """The tensor whose address shows that the caller has resized it or given it other storage."""
        return self.given.value if isinstance(self.given.value, torch.Tensor) else self.given.tensor

    @property
    def live(self) -> torch.Tensor:
        """For the caller, who may do anything to it."""
        is_callers = self.key is not None and self.watched.shape == self.given.tensor.shape
        return self.watched if is_callers else self.given.tensor.detach()


class Bindings:
    """A change that is refused changes nothing."""

    def __init__(self, engine: Engine, inputs: Names, outputs: Names) -> None:
        self._engine, self._storage, self._program = engine, engine.storage, engine.program
        self._input_names, self._output_names = inputs, outputs
        self.inputs: list[Slot | None] = [None] * len(inputs)
        self.outputs: list[Slot | None] = [None] * len(outputs)
        # What `prepare` found. It holds while `instance` is not None and the watched addresses stay.
        self.instance: Instance | None = None
        self.tensors: Sequence[torch.Tensor] = ()
        self.watched: Sequence[torch.Tensor] = ()
        self.pointers: list[int] = []

    def set_inputs(self, values: Mapping[Key, Any], are_parameters: bool = False) -> None:
        self._storage.join()
        given = {self._input_names.position(key): value for key, value in values.items()}
        sources = {at: self._checked_input(at, value, cast=True).tensor for at, value in given.items()}
        slots = {
            at: self._own(self.inputs[at], each.shape, self._program.inputs[at])
            for at, each in sources.items()
        }
        targets = {slot.given.tensor.untyped_storage().data_ptr() for slot in slots.values()}
        for position, source in sources.items():
            if source.untyped_storage().data_ptr() in targets:  # It came from `get_input`.
                sources[position] = cuda_torch.empty(source.shape, source.dtype, cuda_torch.device_of(source))
                cuda_torch.copy(sources[position], source)
        for position, slot in slots.items():
            cuda_torch.copy(slot.given.tensor, sources[position])
            if slot.is_parameter != are_parameters:
                slot = replace(slot, is_parameter=are_parameters)
            self._put(self.inputs, position, slot)
        self._storage.retire(
            *(sources[at] for at, value in given.items() if not isinstance(value, torch.Tensor))
        )

    def bind_inputs(self, values: Mapping[Key, Any], are_parameters: bool = False) -> None:
        slots = {}
        for key, value in values.items():
            position = self._input_names.position(key)
            slots[position] = Slot.of(self._bindable_input(position, value), key, are_parameters)
        for position, slot in slots.items():
            self._put(self.inputs, position, slot)

    def bind_output(self, key: Key, value: Any) -> None:
        position = self._output_names.position(key)
        self._put(self.outputs, position, Slot.of(self._bindable_output(position, value), key))

    def unbind(self, key: Key | None) -> None:
        sides = (self.inputs, self._input_names), (self.outputs, self._output_names)
        if key is None:
            places = [
                (slots, at)
                for slots, _ in sides
                for at, slot in enumerate(slots)
                if slot and not slot.is_parameter
            ]
        else:
            places = [(slots, at) for slots, names in sides if (at := names.find(key)) is not None]
            if not places:
                known = f"the inputs are {self._input_names} and the outputs {self._output_names}"
                raise BindingError(f"{key!r} names no one input or output; {known}")
        bound = [(slots, at, slot) for slots, at in places if (slot := slots[at]) and slot.key is not None]
        for slots, position, _ in [each for each in bound if each[2].key == key] or bound:
            self._put(slots, position, None)

    def input(self, key: Key) -> Slot:
        position = self._input_names.position(key)
        return self._set_inputs([position])[0]

    def output(self, key: Key) -> Slot:
        position = self._output_names.position(key)
        if self.outputs[position] is None:  # Nothing has run yet.
            port = self._program.outputs[position] if self._program.outputs else None
            shape: Any = port and port.type.shape
            if port is None or not all(isinstance(size, int) for size in shape):
                sized = self.size()
                port, shape = sized.program.outputs[position], sized.output_shapes[position]
            slot = self._own(None, shape, port)
            cuda_torch.fill_bytes(slot.given.tensor, ones=False)
            self._put(self.outputs, position, slot)
        return self._current(self.outputs, position)

    def lend_parameters(self) -> dict[Key, torch.Tensor]:
        """The parameters' tensors, for a clone. From now on they are replaced, and never written."""
        lent: dict[Key, torch.Tensor] = {}
        for position, slot in enumerate(self.inputs):
            if slot is not None and slot.is_parameter and not self._program.inputs[position].mutated:
                self.inputs[position] = replace(slot, key=position)
                lent[position] = slot.given.tensor
        return lent

    def size(self) -> Sized:
        return self._engine.size([slot.given.tensor for slot in self._set_inputs(range(len(self.inputs)))])

    def prepare(self) -> Instance:
        """Checks the bindings as a whole, and points the kernels at them."""
        self.instance = None
        self._storage.join()
        sized = self.size()
        inputs = [slot.given.tensor for slot in self.inputs if slot]
        bound = [
            self._current(self.outputs, position).given if slot and slot.key is not None else None
            for position, slot in enumerate(self.outputs)
        ]
        instance = self._engine.instance_for(sized, inputs, bound)
        for position, (port, shape) in enumerate(zip(sized.program.outputs, sized.output_shapes)):
            if bound[position] is None:
                self._put(self.outputs, position, self._own(self.outputs[position], shape, port))
        slots, states = (
            [slot for slot in (*self.inputs, *self.outputs) if slot],
            self._storage.states.values(),
        )
        self.tensors = (*(slot.given.tensor for slot in slots), *states)
        self.watched = (*(slot.watched for slot in slots), *states)
        instance.insist(self.tensors)
        self._storage.retire()
        if not self._program.value_inputs:
            self.pointers, self.instance = instance.pointers or [], instance
        return instance

    def _put(self, slots: list[Slot | None], position: int, slot: Slot | None) -> None:
        old = slots[position]
        if slot is not old:
            self.instance, self.tensors, self.watched = None, (), ()
            if old is not None:
                self._storage.retire(old)
            slots[position] = slot

    def _own(self, slot: Slot | None, shape: Shape, port: Port) -> Slot:
        """`slot`, if it is storage of the executor's own that will do; else new storage."""
        if slot is not None and slot.key is None:
            tensor = slot.given.tensor
            if (tensor.shape, tensor.dtype, tensor.data_ptr()) == (shape, port.type.dtype, slot.address):
                return slot
        tensor = cuda_torch.empty(shape, port.type.dtype, port.device)
        return Slot.of(Given(repr(port.name), tensor, tensor))

    def _set_inputs(self, positions: Iterable[int]) -> list[Slot]:
        if unset := [self._input_names.labels[at] for at in positions if self.inputs[at] is None]:
            raise BindingError(f"no value is set for {', '.join(unset)}")
        return [self._current(self.inputs, position) for position in positions]

    def _current(self, slots: list[Slot | None], position: int) -> Slot:
        """The slot, checked anew if its tensor has moved."""
        slot = slots[position]
        assert slot is not None
        if slot.watched.data_ptr() != slot.address:
            check = self._bindable_input if slots is self.inputs else self._bindable_output
            slot = Slot.of(check(position, slot.watched), slot.key, slot.is_parameter)
            self._put(slots, position, slot)
        return slot

    def _checked_input(self, position: int, value: Any, cast: bool = False) -> Given:
        port = self._program.inputs[position]
        given = adopt(value, self._input_names.labels[position], port.type.dtype, cast)
        given.check_type(port)
        solve_sizes([port], [given.tensor.shape], complete=False)
        return given

    def _bindable_input(self, position: int, value: Any) -> Given:
        port, given = self._program.inputs[position], self._checked_input(position, value)
        given.check_in_place()
        # A GPU reads pinned host memory where it lies.
        if not given.lies_on(port.device) and not (
            given.lies_on("cpu") and cuda_torch.is_pinned(given.tensor)
        ):
            given.check_device(port.device)
        if port.mutated:
            given.check_writable()
        return given

    def _bindable_output(self, position: int, value: Any) -> Given:
        given = adopt(value, self._output_names.labels[position])
        if self._program.outputs:
            given.check_type(self._program.outputs[position])
            given.check_device(self._program.outputs[position].device)
        given.check_in_place()
        given.check_writable()
        return given
