"""Takes tensors from DLPack producers.

`torch.from_dlpack` ends the process on a negative stride and ignores the read-only flag, so the capsule is
read here first.
"""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from tritonexec.backends.cuda.gpu import open_gpu

CUDA_DEVICE_TYPES = (2, 13)  # Device memory, and managed memory.
LEGACY_DEFAULT_STREAM = 1  # DLPack forbids the handle 0 as ambiguous.
READ_ONLY = 1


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
    strides = described.strides
    backwards = [axis for axis in range(described.rank) if strides[axis] < 0] if strides else []
    _reverse(described, backwards)
    tensor = torch.from_dlpack(capsule)
    _reverse(described, backwards)  # The description is the producer's, and lives as long as the tensor.
    return tensor, [axis for axis in backwards if tensor.shape[axis] > 1], read_only


def _export(producer: Any) -> Any:
    kind, index = producer.__dlpack_device__()
    request = {}
    if kind in CUDA_DEVICE_TYPES:
        request["stream"] = open_gpu(f"cuda:{index}").current_stream() or LEGACY_DEFAULT_STREAM
    try:
        return producer.__dlpack__(**request, max_version=(1, 0))
    except TypeError:  # A producer from before DLPack 1.0.
        return producer.__dlpack__(**request)


def _reverse(described: _Tensor, axes: list[int]) -> None:
    for axis in axes:
        stride = described.strides[axis]
        described.data += max(described.shape[axis] - 1, 0) * stride * (described.bits // 8)
        described.strides[axis] = -stride
