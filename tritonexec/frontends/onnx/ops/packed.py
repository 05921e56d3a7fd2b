"""GGUF's packed formats whose blocks hold 32 values."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from tritonexec.builder import Value
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx.lowering import lowers
from tritonexec.frontends.onnx.open_sizes import divided, same_shape
from tritonexec.frontends.onnx.tensors import dtype_of
from tritonexec.ir.symbolic.indices import product

_BLOCK = 32
_NON_LINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _half(blocks: Value, at: int) -> Value:
    bits = blocks[:, at : at + 1] | blocks[:, at + 1 : at + 2] << 8
    return bits.to(torch.int16).view(torch.float16).to(torch.float32)


def _nibbles(blocks: Value) -> Value:
    """The last 16 bytes hold the first 16 values in their low halves, and the rest in their high ones."""
    return blocks.builder.cat([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], 1)


def _five_bits(blocks: Value) -> Value:
    top = blocks[:, -20:-16].unsqueeze(2) >> blocks.builder.arange(8, dtype=torch.int32) & 1
    return _nibbles(blocks) | top.flatten(1) << 4


def _looked_up(blocks: Value, levels: Sequence[int]) -> Value:
    return blocks.builder.constant(torch.tensor(levels, dtype=torch.float32)).take(_nibbles(blocks))


# For each: the bytes in a block, and its values.
_FORMATS: dict[str, tuple[int, Callable[[Value], Value]]] = {
    "gguf:q4_0": (18, lambda b: _half(b, 0) * (_nibbles(b) - 8)),
    "gguf:q4_1": (20, lambda b: _half(b, 0) * _nibbles(b) + _half(b, 2)),
    "gguf:q5_0": (22, lambda b: _half(b, 0) * (_five_bits(b) - 16)),
    "gguf:q5_1": (24, lambda b: _half(b, 0) * _five_bits(b) + _half(b, 2)),
    "gguf:q8_0": (34, lambda b: _half(b, 0) * b[:, 2:].to(torch.int8)),
    "gguf:q8_1": (36, lambda b: _half(b, 0) * b[:, 4:].to(torch.int8)),
    "gguf:iq4_nl": (18, lambda b: _half(b, 0) * _looked_up(b, _NON_LINEAR_LEVELS)),
    "gguf:mxfp4": (17, lambda b: (b[:, :1].double() - 128).exp2() * _looked_up(b, _TWICE_FLOAT4)),
}


@lowers("DequantizePacked")
def unpack(x: Value, *, format: str, shape: list[int], output_dtype: int = 1) -> Value:
    if format not in _FORMATS:
        raise UnsupportedError(f"the format {format!r} is not supported; these are: {', '.join(_FORMATS)}")
    width, decode = _FORMATS[format]
    count = product(shape[:-1]) * divided(shape[-1], _BLOCK, f"rows of {shape[-1]} are not whole blocks")
    same_shape(x.shape, (count * width,))
    values = decode(x.to(torch.int32).reshape(count, width))
    return values.to(torch.float32).to(dtype_of(output_dtype)).reshape(tuple(shape))
