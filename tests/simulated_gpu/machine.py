"""The memory and streams of the simulated GPUs. Work runs at once, and vector clocks find what would race."""

import bisect
import contextlib
import ctypes
import itertools
import threading
import weakref
from dataclasses import dataclass, field

import torch

HOST = "host"
RUNTIME = ctypes.PyDLL(None)  # runtime.c. Holding the GIL stops other threads from outrunning `catch_up`.
RUNTIME.simulated_context.restype = RUNTIME.simulated_capture_mode.restype = ctypes.POINTER(ctypes.c_int)
RUNTIME.simulated_describe.argtypes = [
    ctypes.c_int,
    ctypes.c_char_p,
    *[ctypes.c_int] * 2,
    *[ctypes.c_size_t] * 2,
]
RUNTIME.simulated_pinned_bytes_from.argtypes = [ctypes.c_void_p]
RUNTIME.simulated_pinned_bytes_from.restype = ctypes.c_size_t


def merged(a, b):
    return {key: max(a.get(key, 0), b.get(key, 0)) for key in {*a, *b}}


def host_bytes(start, size):
    if not size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(start), dtype=torch.uint8)


@contextlib.contextmanager
def unobserved():
    """What a GPU does inside a kernel is hidden from torch's modes, autocast and autograd."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


@dataclass(eq=False)
class Stream:
    gpu: int
    handle: int
    # For each stream, how much of its work precedes this one's end.
    clock: dict = field(default_factory=dict)
    capture: list | None = None
    # The blocks written by kernels that may not have ended when a dependent launch starts.
    in_flight: set = field(default_factory=set)


@dataclass(eq=False)
class Block:
    """The storage of a tensor."""

    device: str  # A GPU's name, or "pinned".
    start: int
    size: int
    owner: Stream | None = (
        None  # The stream that may reuse it at once. With None, all work on it must be done.
    )
    serial: int = 0
    reads: dict = field(default_factory=dict)
    writes: dict = field(default_factory=dict)
    is_held_back: bool = False  # torch's allocator waits for its own copies before it reuses pinned memory.

    def bytes(self):
        return host_bytes(self.start, self.size)


class Machine:
    def __init__(self):
        self._lock = threading.RLock()
        self.serials = itertools.count(0x10000, 64)  # They are handles too.
        self.violations = []
        self._blocks = []  # By address.
        self.streams, self.events, self._captured = {}, {}, {}
        self.destroyed = set()  # Handles of streams.
        self.defaults = [Stream(gpu, 0) for gpu in range(2)]
        self.host_clock = {}
        self.allocations = self._waits = 0
        self.capacity = float("inf")
        self.since = 0  # `bytes_in_use` counts the blocks made after this serial.
        self._journal_readers = (
            lambda gpu, handle, _: self.new_stream(gpu, handle),
            lambda gpu, handle, event: self.record(event, self.stream(gpu, handle)),
            lambda gpu, handle, event: self.follow(self.stream(gpu, handle), self.events[event][1]),
            lambda gpu, _, event: self.wait_for(self.events[event][1]),
            lambda gpu, handle, _: self.wait_for(self.uncaptured(self.stream(gpu, handle)).clock),
            lambda gpu, *_: self.wait_for(self._all_work(gpu)),
            self._begin_capture,
            lambda gpu, handle, _: setattr(self.stream(gpu, handle), "capture", None),
            self._replay,
        )

    def require(self, condition, message):
        if not condition:
            self.violations.append(message)
            raise AssertionError(message)

    @contextlib.contextmanager
    def step(self):
        """Anything that reads or changes the machine does so in here, once it has caught up with torch."""
        with self._lock:
            self.catch_up()
            yield

    def catch_up(self):
        entry = (ctypes.c_int64 * 4)()
        with self._lock:
            while RUNTIME.simulated_next_entry(entry):
                self._journal_readers[entry[0]](*entry[1:])

    @property
    def context(self):
        """The GPU whose context is current on this thread, or None."""
        gpu = RUNTIME.simulated_context()[0]
        return None if gpu < 0 else gpu

    @context.setter
    def context(self, gpu):
        RUNTIME.simulated_context()[0] = -1 if gpu is None else gpu

    # Streams.

    def new_stream(self, gpu=0, handle=None):
        stream = Stream(gpu, handle or next(self.serials))
        self.streams[stream.handle] = stream
        return stream

    def stream(self, gpu, handle):
        self.require(handle not in self.destroyed, "a stream was used after it was destroyed")
        return self.streams[handle] if handle else self.defaults[gpu]

    def current_stream(self, gpu):
        handle = torch._C._cuda_getCurrentRawStream(gpu)
        with self.step():
            return self.stream(gpu, handle)

    def uncaptured(self, stream):
        self.require(stream.capture is None, "a captured stream was tied to work outside its capture")
        return stream

    def record(self, event, stream):
        self.events[event] = stream, dict(self.uncaptured(stream).clock)

    def follow(self, stream, clock):
        stream.clock = merged(self.uncaptured(stream).clock, clock)

    def work_between(self, *events):
        """The simulated GPUs' clock: each piece of work takes a millisecond."""
        with self.step():
            (stream, start), (_, end) = map(self.events.get, events)
            self.require(self.is_done(end), "an event was read before it had happened")
            return float(end.get(stream, 0) - start.get(stream, 0))

    def _begin_capture(self, gpu, handle, graph):
        self.stream(gpu, handle).capture = self._captured[graph] = []

    def _replay(self, gpu, handle, graph):
        for work in self._captured[graph]:
            self.submit(self.stream(gpu, handle), work, catches_up=False)

    def submit(self, stream, work, catches_up=True):
        """Runs `work(stream)`, or records it if the stream is being captured."""
        with self.step() if catches_up else self._lock:
            if stream.capture is not None:
                return stream.capture.append(work)
            stream.clock = merged(stream.clock, self.host_clock)
            stream.clock[stream] = stream.clock.get(stream, 0) + 1
            with unobserved():
                return work(stream)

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

    def wait_for(self, clock):
        self._waits += 1
        self.host_clock = merged(self.host_clock, clock)

    @property
    def waits(self):
        """How often the host has waited for a GPU."""
        with self.step():
            return self._waits

    def is_done(self, clock):
        return all(time <= self.host_clock.get(stream, 0) for stream, time in clock.items())

    def _all_work(self, *gpus):
        streams = [each for each in (*self.defaults, *self.streams.values()) if each.gpu in gpus]
        return {each: each.clock[each] for each in streams if each in each.clock}

    def finish(self):
        """Lets all queued work complete."""
        with self.step():
            self.host_clock = merged(self.host_clock, self._all_work(0, 1))

    def start_counting(self):
        self.finish()
        self.allocations = self._waits = 0
        self.since, self.capacity = next(self.serials), float("inf")

    # Memory.

    @property
    def bytes_in_use(self):
        return sum(each.size for each in self._blocks if each.device != "pinned" and each.serial > self.since)

    def add_block(self, tensor):
        """Follows the storage of a tensor that is pinned or on a GPU, until it is freed."""
        storage = tensor.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()
        owner = self.current_stream(tensor.device.index) if tensor.is_cuda else None
        block = Block(str(tensor.device) if owner else "pinned", start, size, owner, next(self.serials))
        with self.step():
            first = self._position(start) - bool(self._known_block_at(start))
            self._blocks[first : self._position(start + size - 1)] = [block]
            if owner is None or owner.capture is None:  # A captured graph keeps using what it allocated.
                weakref.finalize(storage, self._free, block).atexit = False
            if owner is not None and owner.capture is None:
                block.writes[owner] = owner.clock.get(owner, 0)  # Earlier work there may still use it.
        return block

    def _free(self, block):
        with self.step():
            if self._known_block_at(block.start) is block:
                self._blocks.remove(block)
            known = merged(self.host_clock, block.owner.clock if block.owner else {})
            work = merged(block.reads, block.writes)
            if not block.is_held_back and any(time > known.get(stream, 0) for stream, time in work.items()):
                self.violations.append(f"{block.size} bytes of {block.device} were freed under queued work")

    def _position(self, address):
        return bisect.bisect_right(self._blocks, address, key=lambda block: block.start)

    def _known_block_at(self, address):
        block = self._blocks[position - 1] if (position := self._position(address)) else None
        return block if block and address < block.start + block.size else None

    def block_at(self, address):
        """The block that a kernel's pointer lies in, or None if no GPU can reach the address."""
        with self._lock:
            block = self._known_block_at(address)
        if block is None and (size := RUNTIME.simulated_pinned_bytes_from(address)):
            return Block("pinned", address, size)
        return block

    def block_of(self, tensor):
        """None for a tensor that is empty, or in the host's pageable memory."""
        address = tensor.untyped_storage().data_ptr()
        if not (address and (tensor.is_cuda or RUNTIME.simulated_pinned_bytes_from(address))):
            return None
        with self._lock:
            return self._known_block_at(address) or self.add_block(tensor)
