"""ONNX's element types and stored tensors, as torch's."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import torch
from onnx import SparseTensorProto, TensorProto, numpy_helper

from tritonexec.errors import GraphError, UnsupportedError
from tritonexec.frontends.onnx.files import read_external

DTYPES: dict[int, torch.dtype] = {
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.FLOAT: torch.float32,
    TensorProto.DOUBLE: torch.float64,
}
ELEMENT_TYPES = {dtype: code for code, dtype in DTYPES.items()}

_MAX_DENSIFIED_ELEMENTS = 1 << 28


def dtype_of(code: int) -> torch.dtype:
    if code in DTYPES:
        return DTYPES[code]
    name = next((name.lower() for name, value in TensorProto.DataType.items() if value == code), code)
    raise UnsupportedError(f"the element type {name} is not supported")


def read_tensor(proto: TensorProto, model_path: Path | None) -> torch.Tensor:
    dtype, shape = dtype_of(proto.data_type), list(proto.dims)
    try:
        if min(shape, default=0) < 0:
            raise ValueError("a size is negative")
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        if proto.data_location == TensorProto.EXTERNAL:
            data = read_external(proto, math.prod(shape) * dtype.itemsize, model_path)
        else:
            data = torch.from_numpy(numpy_helper.to_array(proto).flatten().view(np.uint8))
        return (data != 0 if dtype == torch.bool else data.view(dtype)).reshape(shape)
    except (ValueError, TypeError, RuntimeError) as error:
        raise GraphError(
            f"the data of tensor {proto.name!r} does not fit its shape {shape}: {error}"
        ) from None


def read_sparse_tensor(proto: SparseTensorProto, model_path: Path | None) -> torch.Tensor:
    values, indices = read_tensor(proto.values, model_path), read_tensor(proto.indices, model_path)
    shape, name = list(proto.dims), proto.values.name
    if math.prod(shape) > _MAX_DENSIFIED_ELEMENTS:
        raise UnsupportedError(f"sparse tensors of over {_MAX_DENSIFIED_ELEMENTS} elements are not supported")
    try:
        dense = values.new_zeros(shape)
        (dense if indices.ndim == 2 else dense.view(-1)).index_put_(
            tuple(indices.t().reshape(-1, len(values))), values
        )
    except (IndexError, TypeError, RuntimeError) as error:
        raise GraphError(f"the sparse tensor {name!r} does not fit its shape {shape}: {error}") from None
    return dense
