"""A strict stand-in for the CUDA driver. It takes the real binding types, and runs the kernels on the CPU.

What the real driver refuses gets its status here. What would crash or corrupt there is a violation.
"""

import ctypes
import functools
import itertools
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch
from cuda.bindings import driver as real

from emulator import PointerArgument, parameter_sizes
from tests.emulation import run_binary
from tests.runtime.fake_memory import merged
from tritonexec.backends.interpreter import interpret
from tritonexec.plan import Binary, Code

OK = real.CUresult.CUDA_SUCCESS
NOT_READY = real.CUresult.CUDA_ERROR_NOT_READY
RELAXED = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
GLOBAL = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
CONTEXTS = 0xC000
FULL_EDGE, EARLY_EDGE = (0, 0, 0), (1, 0, 1)  # From which port, to which, and of which type.

SCALARS = {
    "i1": ctypes.c_int8,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}
ELEMENTS = {
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"fp{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "bf16": torch.bfloat16,
    "i1": torch.bool,
    "u1": torch.bool,
}


@dataclass
class Module:
    gpu: int
    code: Code
    binary: Binary
    shared_limit: int = 48 << 10
    clock: dict | None = None  # Of its last launch.


@dataclass(frozen=True)
class Node:
    driver: "FakeDriver"
    module: int
    grid: tuple
    values: tuple  # Copied when the node is made or patched, as the driver does.
    dependent: bool

    def __call__(self, stream):
        self.driver.execute(self, stream)


def in_context(method=None, *, unsafe=False):
    """Counts the call, and checks that it has a context and ends nobody's capture."""
    if method is None:
        return functools.partial(in_context, unsafe=unsafe)

    @functools.wraps(method)
    def call(self, *args):
        with self.machine.lock:
            self.counts[method.__name__] += 1
            if failure := self.failures.pop(method.__name__, None):
                return failure(), None
            self.require(self.contexts, f"{method.__name__} with no current context")
            if unsafe and any(stream.capture is not None for stream in self.machine.streams.values()):
                self.require(self.mode[0] == RELAXED, f"{method.__name__} would end a capture")
            result = method(self, *args)
            return result if isinstance(result, tuple) else (OK,) if result is None else (OK, result)

    return call


class FakeDriver:
    def __init__(self, machine, emulates=False):
        self.emulates = emulates  # Whether it runs the PTX or interprets the source.
        self.machine, self.require = machine, machine.require
        self.counts = Counter()
        self.failures = {}  # By call: a function that runs once, and raises or returns a status.
        self.binaries = {}
        self.launched = []
        self.modules, self.graphs, self.executables, self.events = {}, {}, {}, {}
        self._serial = itertools.count(0x10000)

    def __getattr__(self, name):
        if name.startswith("CU"):
            return getattr(real, name)
        raise AttributeError(f"the fake driver has no {name}")

    @property
    def contexts(self):
        return self.machine.thread("contexts", [])

    @property
    def mode(self):
        return self.machine.thread("mode", [GLOBAL])

    @property
    def live_handles(self):
        return len(self.modules) + len(self.graphs) + len(self.executables) + len(self.events)

    def compile(self, code):
        binary = Binary(b"cubin %d" % hash(code), "", code.name, code.num_warps, shared_bytes=100_000)
        return self.register(code, binary)

    def register(self, code, binary):
        self.binaries[binary.cubin] = code, binary
        return binary

    def stream(self, handle):
        self.require(int(handle) not in self.machine.destroyed, "a stream was used after it was destroyed")
        return self.machine.streams[int(handle)] if int(handle) else self.machine.defaults[self.contexts[-1]]

    def new(self, table, value):
        handle = next(self._serial)
        table[handle] = value
        return handle

    def live(self, table, handle):
        self.require(int(handle) in table, "a handle was used after it was destroyed")
        return table[int(handle)]

    def destroy(self, table, handle):
        self.live(table, handle)
        del table[int(handle)]

    # Contexts.

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, 13020

    def cuDeviceGet(self, index):
        return OK, real.CUdevice(index)

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, real.CUcontext(CONTEXTS + int(device))

    def cuCtxGetCurrent(self):
        return OK, real.CUcontext(CONTEXTS + self.contexts[-1] if self.contexts else 0)

    def cuCtxSetCurrent(self, context):
        self.contexts[-1:] = [int(context) - CONTEXTS]
        return (OK,)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(int(context) - CONTEXTS)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, real.CUcontext(CONTEXTS + self.contexts.pop())

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self.mode[0] = self.mode[0], real.CUstreamCaptureMode(mode)
        return OK, before

    # Streams and events.

    @in_context
    def cuStreamCreate(self, flags):
        return real.CUstream(self.machine.new_stream(self.contexts[-1]).handle)

    @in_context
    def cuStreamDestroy(self, handle):
        self.machine.destroyed.add(self.stream(handle).handle)

    def cuStreamIsCapturing(self, handle):
        if not self.contexts:
            return real.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        return OK, real.CUstreamCaptureStatus(int(self.stream(handle).capture is not None))

    def _uncaptured(self, handle):
        stream = self.stream(handle)
        self.require(stream.capture is None, "a captured stream was tied to work outside its capture")
        self.require(stream.gpu == self.contexts[-1], "a stream of another context")
        return stream

    @in_context(unsafe=True)
    def cuStreamQuery(self, handle):
        return (OK if self.machine.is_done(self._uncaptured(handle).clock) else NOT_READY,)

    @in_context(unsafe=True)
    def cuStreamSynchronize(self, handle):
        self.machine.wait_for(self._uncaptured(handle).clock)

    @in_context
    def cuStreamWaitEvent(self, handle, event, flags):
        stream = self._uncaptured(handle)
        stream.clock = merged(stream.clock, self.live(self.events, event)["clock"])

    @in_context
    def cuEventCreate(self, flags):
        timed = flags != real.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return real.CUevent(self.new(self.events, {"clock": {}, "timed": timed, "gpu": self.contexts[-1]}))

    @in_context
    def cuEventRecord(self, handle, stream):
        event, stream = self.live(self.events, handle), self._uncaptured(stream)
        self.require(event["gpu"] == stream.gpu, "an event of another context")
        event.update(clock=dict(stream.clock), time=stream.clock.get(stream, 0))

    @in_context(unsafe=True)
    def cuEventQuery(self, handle):
        return (OK if self.machine.is_done(self.live(self.events, handle)["clock"]) else NOT_READY,)

    @in_context(unsafe=True)
    def cuEventSynchronize(self, handle):
        self.machine.wait_for(self.live(self.events, handle)["clock"])

    @in_context
    def cuEventElapsedTime(self, *handles):
        """Each piece of work takes a millisecond."""
        start, end = (self.live(self.events, handle) for handle in handles)
        self.require(start["timed"] and end["timed"] and self.machine.is_done(end["clock"]), "untimed events")
        return float(end["time"] - start["time"])

    @in_context
    def cuEventDestroy(self, handle):
        self.destroy(self.events, handle)

    # Modules and launches.

    @in_context(unsafe=True)
    def cuModuleLoadData(self, cubin):
        return real.CUmodule(self.new(self.modules, Module(self.contexts[-1], *self.binaries[cubin])))

    @in_context
    def cuModuleGetFunction(self, module, symbol):
        self.require(symbol == self.live(self.modules, module).binary.symbol.encode(), "no such symbol")
        return real.CUfunction(int(module))

    @in_context
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == real.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.live(self.modules, function).shared_limit = value

    @in_context(unsafe=True)
    def cuModuleUnload(self, handle):
        module = self.live(self.modules, handle)
        self.require(self.machine.is_done(module.clock or {}), "a module was unloaded under queued work")
        self.require(self.machine.current_stream(module.gpu).capture is None, "an unload inside a capture")
        self.destroy(self.modules, handle)

    def _node(self, function, shape, table, dependent):
        module = self.live(self.modules, function)
        grid = shape.gridDimX, shape.gridDimY, shape.gridDimZ
        self.require(module.gpu == self.contexts[-1], "a function of another context")
        self.require(min(grid) > 0 and max(grid[1:]) < 1 << 16, f"the grid {grid}")
        self.require(
            (shape.blockDimX, shape.blockDimY, shape.blockDimZ) == (32 * module.binary.num_warps, 1, 1),
            "block",
        )
        self.require(
            module.binary.shared_bytes == shape.sharedMemBytes <= module.shared_limit, "shared memory"
        )
        types = [SCALARS.get(each.type, ctypes.c_uint64) for each in module.code.parameters]
        types += [ctypes.c_uint64] * 2
        if self.emulates:
            types = [{4: ctypes.c_int32, 8: ctypes.c_int64}[n] for n in parameter_sizes(module.binary.ptx)]
        addresses = (ctypes.c_uint64 * len(types)).from_address(int(table))
        values = tuple(kind.from_address(address).value for kind, address in zip(types, addresses))
        return Node(self, int(function), grid, values, dependent)

    def _check_waits(self, node):
        waits = self.modules[node.module].code.dependent
        self.require(waits or not node.dependent, "it would not wait for its inputs")

    @in_context
    def cuLaunchKernelEx(self, config, function, table, extra):
        early = real.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes = config.attrs[: config.numAttrs]
        dependent = any(a.id == early and a.value.programmaticStreamSerializationAllowed for a in attributes)
        node, stream = self._node(function, config, table, dependent), self.stream(config.hStream)
        self._check_waits(node)
        self.require(stream.gpu == self.contexts[-1], "a stream of another context")
        self.machine.submit(stream, node)

    def execute(self, node, stream):
        module, machine = self.live(self.modules, node.module), self.machine
        *values, scratch, profile = node.values
        self.require(profile == 0 and bool(scratch) == bool(module.binary.scratch_bytes), "hidden parameters")
        blocks, arguments = {}, []
        for parameter, value in zip(module.code.parameters, values, strict=True):
            if parameter.type.startswith("*"):
                dtype, block = ELEMENTS[parameter.type[1:]], machine.block_at(value)
                self.require(block or not value, f"{parameter.name} points at no memory that a GPU can reach")
                if block:
                    self.require(block.device in ("pinned", f"cuda:{stream.gpu}"), "another GPU's memory")
                    rest = blocks.setdefault(block, block.bytes())[value - block.start :]
                value = (
                    rest[: len(rest) // dtype.itemsize * dtype.itemsize].view(dtype)
                    if block
                    else torch.empty(0, dtype=dtype)
                )
            arguments.append(value)
        before = {block: memory.clone() for block, memory in blocks.items()}
        if self.emulates:
            self._emulate(module, node)
        else:
            interpret(module.code, node.grid, arguments)
        for block, memory in blocks.items():
            machine.touch(stream, block, writes=not torch.equal(memory, before[block]))
        module.clock = merged(module.clock or {}, stream.clock)
        self.launched.append(node)
        del self.launched[:-100]

    def _emulate(self, module, node):
        def buffer(name, address):
            block = self.machine.block_at(address)
            content = block.bytes().numpy()[address - block.start :]
            # A GPU aligns allocations further than torch does here, as TMA's descriptors need.
            if name == "scratch":
                content = np.empty(len(content) + 256, np.uint8)
                content = content[-content.ctypes.data % 128 + (address - block.start) % 128 :]
            return PointerArgument(name, content, constant=block.is_constant)

        names = [each.type.startswith("*") and each.name for each in module.code.parameters] + ["scratch", ""]
        arguments = [buffer(name, x) if name and x else x for name, x in zip(names, node.values, strict=True)]
        run_binary(module.binary, node.grid, arguments, node.dependent)

    # Graphs.

    @in_context
    def cuGraphCreate(self, flags):
        return real.CUgraph(self.new(self.graphs, {"nodes": {}, "edges": []}))

    @in_context
    def cuGraphAddKernelNode(self, graph, dependencies, count, parameters):
        assert len(dependencies) == count == 0
        node = self._node(parameters.func, parameters, parameters.kernelParams, False)
        return real.CUgraphNode(self.new(self.live(self.graphs, graph)["nodes"], node))

    @in_context
    def cuGraphAddDependencies(self, handle, sources, targets, edges, count):
        graph = self.live(self.graphs, handle)
        assert len(edges) == count
        for source, target, edge in zip(sources, targets, edges, strict=True):
            self.require((edge.from_port, edge.to_port, edge.type) in (FULL_EDGE, EARLY_EDGE), "no such edge")
            node = self.live(graph["nodes"], target)
            self._check_waits(node := replace(node, dependent=bool(edge.type)))
            graph["nodes"][int(target)] = node
            graph["edges"].append((int(source), int(target)))

    @in_context(unsafe=True)
    def cuGraphInstantiate(self, handle, flags):
        graph = self.live(self.graphs, handle)
        self.require(graph["edges"] == list(itertools.pairwise(graph["nodes"])), "kernels would race")
        return real.CUgraphExec(self.new(self.executables, (handle, dict(graph["nodes"]))))

    @in_context
    def cuGraphExecKernelNodeSetParams(self, executable, handle, parameters):
        graph, nodes = self.live(self.executables, executable)
        self.require(int(handle) in self.live(self.graphs, graph)["nodes"], "a node of another graph")
        dependent = nodes[int(handle)].dependent
        nodes[int(handle)] = self._node(parameters.func, parameters, parameters.kernelParams, dependent)

    def cuGraphLaunch(self, executable, handle):
        if not self.contexts:
            return (real.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        with self.machine.lock:
            self.counts["cuGraphLaunch"] += 1
            stream = self._uncaptured(handle)
            for node in self.live(self.executables, executable)[1].values():
                self.require(self.live(self.modules, node.module).gpu == stream.gpu, "a graph of another GPU")
                self.machine.submit(stream, node)
        return (OK,)

    @in_context
    def cuGraphDestroy(self, handle):
        self.destroy(self.graphs, handle)

    @in_context
    def cuGraphExecDestroy(self, handle):
        self.destroy(self.executables, handle)
