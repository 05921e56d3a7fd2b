"""A loaded plan at one set of sizes. All that a run still needs is the addresses of its tensors."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence

import torch

from tritonexec.backends.cuda import cuda_torch
from tritonexec.backends.cuda.graph import Replay
from tritonexec.errors import BindingError, UnsupportedError
from tritonexec.plan import ALIGNMENT, Layout, Role, Step
from tritonexec.runtime.layouts import extent_of, span_of
from tritonexec.runtime.loaded import LoadedPlan
from tritonexec.runtime.overlap import overlapping_pairs
from tritonexec.runtime.shapes import Shape
from tritonexec.runtime.stepper import Stepper
from tritonexec.runtime.storage import Storage

Tensors = Sequence[torch.Tensor]


class Instance:
    """Call `accept`, then `launch` on the same tensors. That returns whether a stream capture recorded it."""

    def __init__(
        self,
        loaded: LoadedPlan,
        sizes: Mapping[str, int],
        ports: Sequence[tuple[Shape, torch.dtype, Layout]],
        storage: Storage,
    ) -> None:
        """`ports` describes the inputs, then the outputs."""
        self.loaded, self.sizes = loaded, sizes
        self.pointers: list[int] | None = None  # Those last accepted.
        self.resources = (loaded, *storage.arenas.values())
        self._extents = [
            dtype.itemsize * (math.prod(shape) if layout.strides is None else span_of(shape, layout.strides))  # type: ignore[arg-type]
            for shape, dtype, layout in ports
        ] + [extent_of(state) for state in storage.states.values()]
        self._aligned = [layout.aligned for *_, layout in ports] + [True] * len(storage.states)
        # An address below this takes the full check: a null pointer, or any if a layout is unaligned.
        self._lowest = 1 if all(self._aligned) else math.inf
        self.is_released = False

        values = loaded.values(sizes)
        parts: list[Step | Replay] = []
        for segment in loaded.segments:
            if segment[0] not in loaded.nodes:
                parts.append(loaded.plan.steps[segment[0]])
            elif replay := loaded.replay(segment, values):
                parts.append(replay)
        self._replays = [part for part in parts if isinstance(part, Replay)]
        poisons = os.environ.get("TRITONEXEC_CHECK_MEMORY") == "1"
        self.launch: Callable[[Tensors], bool]
        if len(parts) == len(self._replays) == 1 and not poisons:
            self.launch = self._replays[0].launch
        else:
            self.launch = SteppedRun(loaded, sizes, storage, parts, poisons).launch

    def accept(self, tensors: Tensors, pointers: list[int]) -> bool:
        """Points the kernels at tensors of the right types, shapes and strides.

        Returns false if their alignment needs another instance, and raises if they overlap harmfully.
        """
        if pointers != self.pointers:
            end = self._lowest
            for start, extent in sorted(zip(pointers, self._extents)):
                if start < end or start % ALIGNMENT:
                    if not self._fits(pointers):
                        return False
                    self.loaded.hazards.check(tensors, pointers, self._extents)
                    break
                end = start + extent
            self.pointers = None
            for replay in self._replays:
                replay.point(pointers)
        self.pointers = pointers
        return True

    def bind_or_raise(self, tensors: Tensors) -> list[int]:
        """`accept`, for the tensors that this instance was chosen for. Returns their addresses."""
        pointers = [each.data_ptr() for each in tensors]
        if not self.accept(tensors, pointers):
            raise BindingError("the storage of a state was freed; make a new executor")
        return pointers

    def release(self) -> None:
        """Gives up the graphs and the arenas. No tensors are accepted after this."""
        self.pointers, self._lowest, self.is_released = None, math.inf, True
        self.resources = (self.loaded,)
        while self._replays:
            self.loaded.recycle(self._replays.pop())

    def _fits(self, pointers: list[int]) -> bool:
        return not self.is_released and all(
            not extent or (pointer and (pointer % ALIGNMENT == 0) == aligned)
            for pointer, extent, aligned in zip(pointers, self._extents, self._aligned)
        )


class SteppedRun:
    """A run that is more than one CUDA graph: on the host, on several devices, or with poisoned memory."""

    def __init__(
        self,
        loaded: LoadedPlan,
        sizes: Mapping[str, int],
        storage: Storage,
        parts: Sequence[Step | Replay],
        poisons: bool,
    ) -> None:
        self._loaded, self._sizes, self._storage = loaded, sizes, storage
        self._parts, self._poisons = parts, poisons
        self._uses_host = not all(isinstance(part, Replay) for part in parts)

    def launch(self, tensors: Tensors) -> bool:
        storage = self._storage
        captured = not storage.join()
        if captured and self._uses_host:
            raise UnsupportedError("a plan on several devices cannot run inside a CUDA graph capture")
        if self._poisons:
            self._poison(tensors)
        stepper = Stepper(self._loaded, self._sizes, storage, tensors)
        try:
            for part in self._parts:
                if isinstance(part, Replay):
                    part.launch()
                else:
                    stepper.run(part)
            stepper.finish()
        except BaseException as error:  # Such as Ctrl-C, between two steps that write state.
            storage.faults.spoil(type(error).__name__)
            raise
        storage.leave()
        if self._uses_host:
            storage.faults.report()
        return captured

    def _poison(self, tensors: Tensors) -> None:
        for device, size in self._loaded.plan.arena_sizes.items():
            cuda_torch.fill_bytes(self._storage.arenas[device][:size], ones=True)
        pointers, extents = [each.data_ptr() for each in tensors], [extent_of(each) for each in tensors]
        shared = {
            position
            for pair in overlapping_pairs(pointers, extents, [True] * len(tensors))
            for position in pair
        }
        for (role, _), position in self._loaded.positions.items():
            if role is Role.OUTPUT and position not in shared:
                cuda_torch.fill_bytes(tensors[position], ones=True)
