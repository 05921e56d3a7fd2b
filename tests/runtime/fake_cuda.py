"""Puts the fake GPUs in the place of torch's CUDA calls, the driver and Triton's compiler."""

import contextlib
import gc

import torch

import tritonexec.api  # noqa: F401  (Imported under the patches, it would keep them.)
from tests.runtime.fake_driver import FakeDriver
from tests.runtime.fake_memory import Machine
from tritonexec.backends.cuda import cuda_torch
from tritonexec.backends.cuda import gpu as cuda
from tritonexec.backends.cuda import graph as cuda_graph
from tritonexec.backends.cuda import queue as cuda_queue
from tritonexec.backends.triton import compilation
from tritonexec.compiler.tuning import scheduling
from tritonexec.plan import Binary


class FakeCuda:
    """Calling it copies a tensor to `device`."""

    device = "cuda:0"

    def __init__(self, monkeypatch, gpus, emulates=False):
        if torch.cuda.is_initialized():
            gc.collect()  # Real executors that are garbage must not meet the fake driver.
        self.machine = machine = Machine(gpus)
        self.driver = FakeDriver(machine, emulates)
        self.counts, self.launches_at_waits = self.driver.counts, []
        on_host = cuda_torch.allocator
        fill_bytes = cuda_torch.fill_bytes

        def allocator(shape, dtype, device):
            if device.startswith("cpu"):
                return on_host(shape, dtype, device)
            return lambda: machine.allocate(shape, dtype, device)

        def fill(tensor, ones):
            if machine.device_of(tensor) == "cpu":
                return fill_bytes(tensor, ones)
            self.write(tensor, lambda each: fill_bytes(each, ones))

        replacements = {
            "gpu_count": lambda: gpus,
            "start": lambda: None,
            "stream_getter": lambda: lambda gpu: machine.current_stream(gpu).handle,
            "current_stream_is_external": lambda gpu: machine.current_stream(gpu).is_external,
            "stall": lambda gpu, cycles: None,
            "device_of": machine.device_of,
            "is_pinned": lambda tensor: machine.device_of(tensor) == "cpu" and bool(machine.block_of(tensor)),
            "allocator": allocator,
            "pinned": lambda shape, dtype: machine.allocate(shape, dtype, "pinned"),
            "fill_bytes": fill,
            "copy": machine.copy,
            "upload": machine.upload,
            "download_later": self._download_later,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(cuda_torch, name, replacement)
        for module in (cuda, cuda_graph, cuda_queue):
            monkeypatch.setattr(module, "driver", self.driver)

        monkeypatch.setattr(compilation, "target_of", lambda device: compilation.parse_target("sm_90"))
        self._really_compile = compilation.try_compile_all
        for module in (compilation, scheduling):
            monkeypatch.setattr(module, "try_compile_all", self._compile_all)

    def _download_later(self, tensor):
        """The fake's copy waits at once, so the log tells when the caller would have."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype)
        self.machine.copy(copy, tensor)
        return lambda: self.launches_at_waits.append(self.counts["cuGraphLaunch"]) or copy

    def _compile_all(self, codes, target):
        if not self.driver.emulates:
            return {code: self.driver.compile(code) for code in codes}
        results = self._really_compile(codes, target)
        for code, result in results.items():
            if isinstance(result, Binary):
                self.driver.register(code, result)
        return results

    def __call__(self, tensor, device=None, foreign=False):
        with torch.inference_mode():
            target = self.machine.allocate(tensor.shape, tensor.dtype, device or self.device, foreign)
            target.copy_(tensor)
        return target

    def write(self, tensor, action):
        """Queues `action(tensor)` on the current stream, as one of torch's own kernels."""
        machine, block = self.machine, self.machine.block_of(tensor)

        def work(stream):
            machine.touch(stream, block, writes=True)
            action(tensor)

        machine.submit(machine.current_stream(int(block.device[5:])), work)

    @contextlib.contextmanager
    def stream(self, stream=None):
        """Makes a side stream the current one."""
        stream = stream or self.machine.new_stream()
        streams, before = self.machine.thread("streams", {}), self.machine.current_stream(stream.gpu)
        streams[stream.gpu] = stream
        try:
            yield stream
        finally:
            streams[stream.gpu] = before

    @contextlib.contextmanager
    def capture(self):
        """Like `torch.cuda.graph`. Gives the function that replays what the block queued."""
        self.machine.finish()
        recorded = []
        with self.stream() as stream:
            stream.capture = recorded
            try:
                yield lambda: [self.machine.submit(self.machine.current_stream(0), work) for work in recorded]
            finally:
                stream.capture = None
