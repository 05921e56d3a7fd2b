"""Runs that leave no trace, for timing: all that a run would write is a scratch copy."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from tritonexec.backends import cuda_torch
from tritonexec.plan import ALIGNMENT, Step
from tritonexec.runtime.executor import BaseExecutor
from tritonexec.runtime.instance import Instance
from tritonexec.runtime.layouts import span_of
from tritonexec.runtime.stepper import Stepper
from tritonexec.runtime.storage import Storage


class Rehearsal:
    """The plan for an executor's bindings, pointed at scratch outputs, state and mutated inputs."""

    def __init__(self, instance: Instance, storage: Storage, tensors: Sequence[torch.Tensor]) -> None:
        self.plan, self.sizes = instance.loaded.plan, instance.sizes
        self.gpus = {name: queue.gpu for name, queue in storage.queues.items()}
        self._instance, self._storage = instance, storage
        written = instance.loaded.hazards.written
        self._tensors = [_scratch(each) if is_written else each for each, is_written in zip(tensors, written)]
        count = len(self.plan.inputs)
        self.inputs, self.outputs = (
            self._tensors[:count],
            self._tensors[count : count + len(self.plan.outputs)],
        )
        instance.insist(self._tensors)

    def run(self) -> None:
        """Queues one whole run, as `Executor.run` does."""
        self._instance.launch(self._tensors)

    def wait(self) -> None:
        self._storage.wait()

    def time_steps(self) -> list[tuple[Step, float]]:
        """Runs the steps one at a time. Returns the seconds of each, by the clock of its own device."""
        loaded = self._instance.loaded
        stepper = Stepper(loaded, self.sizes, self._storage, self._tensors)
        values = loaded.values(self.sizes)
        values[: len(self._tensors)] = [each.data_ptr() for each in self._tensors]
        timed = []
        for position, step in enumerate(self.plan.steps):
            if position in loaded.calls:
                call = loaded.calls[position]
                grid, (*arguments, scratch, _) = (
                    [values[at] for at in slots] for slots in (call.grid, call.arguments)
                )
                launch = functools.partial(call.kernel.launch, grid, arguments, scratch)
                seconds = self.gpus[step.device].time(launch) if min(grid) > 0 else 0.0
            else:
                # A copy is a GPU's work whichever way it goes.
                devices = [
                    buffer.device for buffer in (*step.writes, *step.reads) if buffer.device in self.gpus
                ]
                clock = self.gpus[devices[0]].time if devices else _host_time
                seconds = clock(functools.partial(stepper.run, step))
                stepper.finish()
            timed.append((step, seconds))
        return timed


@contextlib.contextmanager
def rehearse(executor: BaseExecutor) -> Iterator[Rehearsal]:
    """Holds the executor for the block. Its inputs must be set, and it is left as it was."""
    with executor._lock:
        storage, bindings = executor._storage, executor._bindings
        storage.faults.check()
        instance = bindings.prepare()
        rehearsal = Rehearsal(instance, storage, bindings.tensors)
        try:
            yield rehearsal
        finally:
            storage.wait()
        storage.faults.check()


def _scratch(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and alignment, so that the same kernels serve it."""
    offset = tensor.data_ptr() % ALIGNMENT // tensor.itemsize
    length = offset + span_of(tensor.shape, tensor.stride())
    memory = cuda_torch.empty((length,), tensor.dtype, cuda_torch.device_of(tensor))
    copy = memory.as_strided(tensor.shape, tensor.stride(), offset)
    cuda_torch.copy(copy, tensor)
    return copy


def _host_time(action: Callable[[], None]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
