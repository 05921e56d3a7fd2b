"""How a simulated GPU runs a kernel: compiled PTX in the emulator, or its source in the interpreter."""

import ctypes
import functools
import os
import pickle
import re

import torch

from emulator import PointerArgument, parameter_sizes
from tests.emulation import run_binary
from tests.simulated_gpu import KERNELS
from tritonexec.backends.cuda.gpu import LoadedKernel
from tritonexec.backends.interpreter import interpret
from tritonexec.backends.triton import compilation
from tritonexec.compiler.tuning import scheduling
from tritonexec.plan import Binary, pointer_type

SCALARS = {
    "i1": ctypes.c_int8,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
}
ELEMENTS = {
    "*u1": torch.bool,
    **{
        pointer_type(each): each
        for each in (torch.bool, torch.bfloat16, torch.half, torch.float, torch.double)
    },
    **{
        f"*{kind[0]}{bits}": getattr(torch, f"{kind}{bits}")
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
}
BINARIES = {}  # By cubin, which is all that the driver is given.


def uncompiled(code):
    """A binary that holds source to interpret. It takes more shared memory than a kernel gets unasked."""
    return Binary(pickle.dumps(code), "", code.name, code.num_warps, shared_bytes=50_000)


class Interpreted:
    def __init__(self, binary):
        self.code = pickle.loads(binary.cubin)
        self.waits = self.code.dependent
        self.types = [SCALARS.get(each.type, ctypes.c_uint64) for each in self.code.parameters]
        self.types += [ctypes.c_uint64] * 2
        self.pointers = [at for at, each in enumerate(self.code.parameters) if each.type in ELEMENTS]

    def run(self, grid, values, blocks, dependent, in_flight):
        """`blocks` has the block of each pointer that is not null, by position. Returns those written."""
        arguments = [*values[:-2]]
        for at in self.pointers:
            dtype = ELEMENTS[self.code.parameters[at].type]
            rest = blocks[at].bytes()[values[at] - blocks[at].start :] if at in blocks else torch.empty(0)
            arguments[at] = rest[: len(rest) // dtype.itemsize * dtype.itemsize].view(dtype)
        before = {block: block.bytes().clone() for block in set(blocks.values())}
        interpret(self.code, grid, arguments)
        return {block for block, content in before.items() if not block.bytes().equal(content)}


class Emulated:
    def __init__(self, binary):
        self.binary = binary
        self.waits = "griddepcontrol.wait" in binary.ptx
        self.types = [
            {1: ctypes.c_int8, 4: ctypes.c_int32, 8: ctypes.c_int64}[n] for n in parameter_sizes(binary.ptx)
        ]
        parameters = re.search(r"\.entry \w+\((.*?)\)", binary.ptx, re.DOTALL)[1].split(",")
        self.pointers = [at for at, each in enumerate(parameters) if ".ptr" in each]

    def run(self, grid, values, blocks, dependent, in_flight):
        arguments = [*values]
        for at, block in blocks.items():
            content = block.bytes().numpy()[values[at] - block.start :]
            arguments[at] = PointerArgument(f"parameter {at}", content, constant=block not in in_flight)
        names = run_binary(self.binary, grid, arguments, dependent).bytes_written
        written = {name for region in +names for name in region.split(" or ")}
        return {block for at, block in blocks.items() if f"parameter {at}" in written}


@functools.lru_cache(1024)
def kernel_of(binary):
    return Emulated(binary) if binary.ptx else Interpreted(binary)


def install():
    """Kernels that will be interpreted are not compiled. Those that `tx.build` made always run as PTX."""
    load, compile_all = LoadedKernel.__init__, compilation.try_compile_all

    def note_and_load(self, gpu, binary):
        BINARIES[binary.cubin] = binary
        load(self, gpu, binary)

    def skip_compiling(codes, target):
        if target.model and os.environ[KERNELS] == "interpreted":
            return {code: uncompiled(code) for code in codes}
        return compile_all(codes, target)

    LoadedKernel.__init__ = note_and_load
    compilation.try_compile_all = scheduling.try_compile_all = skip_compiling
