"""GPU memory and streams for the fake driver. Work runs at once, and vector clocks find what would race."""

import threading
import weakref
from dataclasses import dataclass, field

import torch

HOST = "host"


def merged(a, b):
    return {key: max(a.get(key, 0), b.get(key, 0)) for key in {*a, *b}}


@dataclass(eq=False)
class Stream:
    gpu: int
    handle: int
    # For each stream, how much of its work precedes this one's end.
    clock: dict = field(default_factory=dict)
    capture: list | None = None
    is_external: bool = False


@dataclass(eq=False)
class Block:
    device: str  # A GPU's name, or "pinned".
    start: int
    size: int
    storage: weakref.ref
    owner: Stream | None  # The stream that may reuse it at once. With None, any work on it must be done.
    reads: dict = field(default_factory=dict)
    writes: dict = field(default_factory=dict)
    is_constant: bool = True  # No queued work has written it.

    def bytes(self):
        return torch.empty(0, dtype=torch.uint8).set_(self.storage())


class Machine:
    def __init__(self, gpus):
        self.lock = threading.RLock()
        self.violations = []
        self.blocks = {}
        self.streams = {}
        self.destroyed = set()  # Handles of streams.
        self.defaults = [Stream(gpu, 0) for gpu in range(gpus)]
        self.host_clock = {}
        self.waits = 0
        self.allocations = 0
        self.capacity = float("inf")
        self._local = threading.local()
        # Tensors of these types stand apart from the host's in the runtime's caches, as real ones do.
        quiet = {"__torch_function__": torch._C._disabled_torch_function_impl}
        self._types = {f"cuda:{gpu}": type(f"OnGpu{gpu}", (torch.Tensor,), quiet) for gpu in range(gpus)}

    def require(self, condition, message):
        if not condition:
            self.violations.append(message)
            raise AssertionError(message)

    def thread(self, name, default):
        return self._local.__dict__.setdefault(name, default)

    def new_stream(self, gpu=0, is_external=False):
        with self.lock:
            stream = Stream(gpu, 0x1000 + len(self.streams), is_external=is_external)
            self.streams[stream.handle] = stream
        return stream

    def current_stream(self, gpu):
        return self.thread("streams", {}).get(gpu, self.defaults[gpu])

    @property
    def bytes_in_use(self):
        return sum(block.size for block in list(self.blocks.values()) if block.device != "pinned")

    def allocate(self, shape, dtype, device, foreign=False):
        with self.lock, torch.inference_mode(False):
            tensor = torch.empty(shape, dtype=dtype)
            if self.bytes_in_use + tensor.nbytes > self.capacity:
                raise torch.OutOfMemoryError("the fake GPU is out of memory")
            self.allocations += 1
            storage = tensor.untyped_storage()
            if not storage.nbytes():
                storage.resize_(1)
            storage.fill_(0xA5)
            owner = None if foreign or device == "pinned" else self.current_stream(int(device[5:]))
            block = Block(device, storage.data_ptr(), storage.nbytes(), weakref.ref(storage), owner)
            if owner is not None:  # It may be memory that earlier work on this stream still uses.
                block.writes[owner] = owner.clock.get(owner, 0)
            self.blocks[block.start] = block
            weakref.finalize(storage, self._free, block)
            return tensor.as_subclass(self._types.get(device, torch.Tensor))

    def _free(self, block):
        with self.lock:
            if self.blocks.get(block.start) is block:
                del self.blocks[block.start]
            known = merged(self.host_clock, block.owner.clock if block.owner else {})
            if any(time > known.get(stream, 0) for stream, time in merged(block.reads, block.writes).items()):
                self.violations.append(f"{block.size} bytes of {block.device} were freed under queued work")

    def block_at(self, address):
        blocks = list(self.blocks.values())
        return next((each for each in blocks if each.start <= address < each.start + each.size), None)

    def block_of(self, tensor):
        return self.blocks.get(tensor.untyped_storage().data_ptr())

    def device_of(self, tensor):
        block = self.block_of(tensor)
        return "cpu" if block is None or block.device == "pinned" else block.device

    def submit(self, stream, work):
        """Runs `work(stream)`, or records it if the stream is being captured."""
        with self.lock:
            if stream.capture is not None:
                return stream.capture.append(work)
            stream.clock = merged(stream.clock, self.host_clock)
            stream.clock[stream] = stream.clock.get(stream, 0) + 1
            with torch.inference_mode():
                work(stream)

    def touch(self, stream, block, writes):
        if block is None:
            return
        known = self.host_clock if stream is HOST else stream.clock
        earlier = merged(block.writes, block.reads) if writes else block.writes
        self.require(
            all(time <= known.get(other, 0) for other, time in earlier.items()),
            f"a race on {block.size} bytes of {block.device}",
        )
        if stream is not HOST:
            (block.writes if writes else block.reads)[stream] = stream.clock[stream]
            block.is_constant &= not writes

    def wait_for(self, clock):
        with self.lock:
            self.waits += 1
            self.host_clock = merged(self.host_clock, clock)

    def is_done(self, clock):
        return all(time <= self.host_clock.get(stream, 0) for stream, time in clock.items())

    def finish(self):
        """Lets all queued work complete."""
        with self.lock:
            for stream in (*self.defaults, *self.streams.values()):
                self.host_clock = merged(self.host_clock, stream.clock)

    def copy(self, target, source, wait=True):
        devices = [self.device_of(each) for each in (target, source)]
        streams = [self.current_stream(int(device[5:])) for device in devices if device != "cpu"]
        blocks = [self.block_of(each) for each in (target, source)]

        def work(stream):
            self.touch(stream, blocks[0], writes=True)
            self.touch(HOST if devices[1] == "cpu" else stream, blocks[1], writes=False)
            target.copy_(source)

        if not streams:
            with torch.inference_mode():
                return work(HOST)
        first, last = streams[0], streams[-1]  # torch orders a copy between GPUs with both their streams.
        self.require("cpu" not in devices or first.capture is None, "a transfer inside a capture")
        first.clock = merged(first.clock, last.clock)
        self.submit(first, work)
        last.clock = merged(first.clock, last.clock)
        if devices[0] == "cpu" and (wait or blocks[0] is None):
            self.wait_for(first.clock)

    def upload(self, source, device):
        if device.startswith("cpu"):
            return source.clone(memory_format=torch.contiguous_format)
        target = self.allocate(source.shape, source.dtype, device)
        with torch.inference_mode():
            target.copy_(source)
        self.wait_for(self.current_stream(int(device[5:])).clock)
        return target
