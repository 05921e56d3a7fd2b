"""onnxruntime's weights that are quantised in blocks."""

from __future__ import annotations

import torch

from tritonexec.builder import Value
from tritonexec.builder.nibbles import split_bytes
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx.lowering import axis_of, lowers
from tritonexec.frontends.onnx.narrow import Nibbles
from tritonexec.frontends.onnx.ops.indexing import gather
from tritonexec.frontends.onnx.ops.linalg import matmul
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import ceil_div


def _dequantised(codes: Value, scales: Value, zeros: Value | int, block_size: int, axis: int = -1) -> Value:
    require(block_size > 0, f"block_size must be positive, got {block_size}")

    def spread(x: Value) -> Value:
        return x.float().repeat_interleave(block_size, axis).narrow(axis, 0, codes.shape[axis])

    centred = codes.float() - (spread(zeros) if isinstance(zeros, Value) else zeros)
    return (centred * spread(scales)).to(scales.dtype)


def _fields(packed: Value, bits: int) -> Value:
    require(bits in (2, 4, 8), f"bits must be 2, 4 or 8, got {bits}")
    return packed if bits == 8 else split_bytes(packed, bits)


@lowers("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # It only permits less accuracy.
    weight_prepacked: int = 0,
) -> Value:
    if weight_prepacked:
        raise UnsupportedError(
            "its weight is prepacked for one of onnxruntime's kernels: export it without that"
        )
    codes, scales = _fields(b.reshape(N, -1), bits).narrow(1, 0, K), scales.reshape(N, -1)
    require(scales.shape[1] == ceil_div(K, max(block_size, 1)), "its scales do not match K, N and block_size")
    if zeros is not None:
        zeros = zeros.reshape(N, -1)
        zeros = (_fields(zeros, bits) if zeros.dtype == torch.uint8 else zeros).narrow(1, 0, scales.shape[1])
    if groups is not None:
        scales, block_size = scales.index_select(1, groups[:K]), 1
        zeros = None if zeros is None else zeros.index_select(1, groups[:K])
    result = matmul(a, _dequantised(codes, scales, 1 << bits - 1 if zeros is None else zeros, block_size).T)
    return result if bias is None else result + bias


@lowers("com.microsoft.GatherBlockQuantized")
def gather_blocks(
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    axis, default = axis_of(quantize_axis, data.ndim), 0
    if not isinstance(data, Nibbles):
        data, default = _fields(data, bits), 1 << bits - 1
        zeros = None if zeros is None else _fields(zeros, bits).narrow(-1, 0, scales.shape[-1])
    table = _dequantised(data, scales, default if zeros is None else zeros, block_size, axis)
    return gather(table, indices, axis=gather_axis)
