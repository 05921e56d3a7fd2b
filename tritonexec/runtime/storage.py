"""The memory that an executor owns, and the queues that say when it is no longer in use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch

from tritonexec.backends.cuda import cuda_torch
from tritonexec.backends.cuda.gpu import open_gpu
from tritonexec.backends.cuda.queue import Queue
from tritonexec.errors import BindingError
from tritonexec.runtime.compiled import Compiled
from tritonexec.runtime.faults import Faults
from tritonexec.runtime.tensors import describe
from tritonexec.runtime.weights import Weights


class Storage:
    def __init__(self, program: Compiled, weights: Weights, shared: Mapping[str, torch.Tensor]) -> None:
        devices = sorted({program.options.device, *program.options.devices.values()})
        self.queues = {name: Queue(open_gpu(name)) for name in devices if name.startswith("cuda")}
        self.weights = weights
        self.faults = Faults(pinned=bool(self.queues))
        self.arenas: dict[str, torch.Tensor] = {}
        self.states: dict[str, torch.Tensor] = {}
        self._kept_alive: dict[int, object] = {}
        for name, (initial, device) in program.states.items():
            state = shared[name] if name in shared else cuda_torch.upload(initial.detach(), device)
            expected = f"{describe(initial)} on {cuda_torch.torch_name(device)}"
            if (found := f"{describe(state)} on {cuda_torch.device_of(state)}") != expected:
                raise BindingError(f"state {name!r}: expected {expected}, but the shared one is {found}")
            self.states[name] = state

    def join(self) -> bool:
        """Makes the current streams wait for all queued work. Returns false if one is being captured."""
        joined = [queue.join() for queue in self.queues.values()]
        return all(joined)

    def leave(self) -> None:
        """Call it after queueing work; see `Queue.leave`."""
        for queue in self.queues.values():
            queue.leave()

    def retire(self, *things: object) -> None:
        """Keeps `things` alive until the work queued so far is done."""
        for queue in self.queues.values():
            queue.hold(*things)

    def keep_alive(self, *things: object) -> None:
        """Keeps `things` for as long as the executor lives: a caller's CUDA graph has their addresses."""
        self._kept_alive.update((id(each), each) for each in things)

    def wait(self) -> None:
        for queue in self.queues.values():
            queue.wait()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Allows uploads and allocations in the `with` block, even during a caller's stream capture."""
        with contextlib.ExitStack() as stack:
            for queue in self.queues.values():
                if queue.gpu.is_capturing(queue.gpu.current_stream()):
                    stack.enter_context(queue.gpu.current())
            yield

    def fits(self, sizes: Mapping[str, int]) -> bool:
        return all(
            device in self.arenas and len(self.arenas[device]) >= size for device, size in sizes.items()
        )

    def grow(self, sizes: Mapping[str, int]) -> None:
        """Makes the arenas this large at least. Their addresses may change."""
        for device, size in sizes.items():
            if not self.fits({device: size}):
                self.retire(self.arenas.pop(device, None))
                self.arenas[device] = cuda_torch.empty((size,), torch.uint8, device)
