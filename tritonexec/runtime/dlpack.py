"""Takes tensors from DLPack producers.

`torch.from_dlpack` ends the process on a negative or huge stride and ignores the read-only flag, so the
capsule is read here first.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tritonexec.backends.cuda.gpu import open_gpu
from tritonexec.runtime.layouts import span_of

HOST, CUDA = 1, 2
# torch 2.11 knows neither pinned nor managed memory, which can be read as the host's and the GPU's own.
READ_AS = {3: HOST, 13: CUDA}
LEGACY_DEFAULT_STREAM = 1  # DLPack forbids the handle 0 as ambiguous.
READ_ONLY = 1
MAX_BYTES = 1 << 48  # The address space of today's processors and GPUs.


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def from_dlpack(producer: Any) -> tuple[torch.Tensor, list[int], bool]:
    """The producer's memory, the axes along which that must be flipped, and whether it is read-only.

    The producer is asked to have its data ready on torch's current stream.
    """
    capsule = _export(producer)
    name = _name_of(capsule)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_address_of(capsule, name))
        described, read_only = managed.tensor, bool(managed.flags & READ_ONLY)
    else:
        described, read_only = _Tensor.from_address(_address_of(capsule, b"dltensor")), False
    with _as_torch_reads_it(described) as backwards:
        return torch.from_dlpack(capsule), backwards, read_only


def _export(producer: Any) -> Any:
    kind, index = producer.__dlpack_device__()
    request = {}
    if READ_AS.get(kind, kind) == CUDA:
        request["stream"] = open_gpu(f"cuda:{index}").current_stream() or LEGACY_DEFAULT_STREAM
    try:
        return producer.__dlpack__(**request, max_version=(1, 0))
    except TypeError:  # A producer from before DLPack 1.0.
        return producer.__dlpack__(**request)


@contextmanager
def _as_torch_reads_it(described: _Tensor) -> Iterator[list[int]]:
    """Inside the `with` block, the device is one that torch knows and no stride is negative.

    Yields the axes that this reverses. The description is the producer's, and lives as long as the tensor,
    so it is put back afterwards.
    """
    shape, itemsize = described.shape[: described.rank], max(described.bits // 8, 1)
    data, given = described.data, described.strides[: described.rank] if described.strides else []
    # An older CuPy divides a negative stride in bytes as if unsigned, so -1 arrives as 2**62 - 1.
    strides = [ctypes.c_int64(stride * itemsize).value // itemsize for stride in given]
    strides = [stride if size > 1 and 0 not in shape else 1 for size, stride in zip(shape, strides)]
    span = span_of(shape, [*map(abs, strides)]) if given else math.prod(shape)
    if min(shape, default=0) < 0 or max(span * itemsize, math.prod(filter(None, shape))) >= MAX_BYTES:
        raise ValueError(f"no memory can hold the shape {shape} with the strides {given}")
    kind = described.device[0]
    try:
        described.device[0] = READ_AS.get(kind, kind)
        for axis, stride in enumerate(strides):
            described.data += (shape[axis] - 1) * min(stride, 0) * itemsize
            described.strides[axis] = abs(stride)
        yield [axis for axis, stride in enumerate(strides) if stride < 0]
    finally:
        described.data, described.device[0] = data, kind
        for axis, stride in enumerate(given):
            described.strides[axis] = stride
