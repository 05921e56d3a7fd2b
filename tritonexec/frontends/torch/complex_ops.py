"""ATen's ops on complex tensors, in terms of its ops on their real and imaginary parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tritonexec.frontends.torch.decomposition import leaves, map_leaves, name_of
from tritonexec.utils.compat import OpOverload

Definition = Callable[..., Any]


@dataclass(frozen=True)
class Complex:
    real: Any
    imag: Any

    def map(self, change: Callable[[Any], Any]) -> Complex:
        return Complex(change(self.real), change(self.imag))


_MOVES = """
    _unsafe_view alias chunk clone contiguous cumsum detach diagonal expand flatten flip gather index
    index_select lift_fresh_copy mean movedim narrow neg permute repeat reshape resolve_conj resolve_neg roll
    select slice split split_with_sizes squeeze squeeze_ sum t t_ transpose transpose_ tril triu unbind
    unflatten unfold unsqueeze unsqueeze_ view
"""
# These treat the two parts alike. The numbers are the positions of the operands that may be real.
_LINEAR = {
    **dict.fromkeys(_MOVES.split(), ()),
    **dict.fromkeys(("add", "sub", "rsub", "slice_scatter", "select_scatter"), (0, 1)),
    **dict.fromkeys(("cat", "stack"), (0,)),
    **dict.fromkeys(("copy_", "copy", "fill"), (1,)),
    **dict.fromkeys(("constant_pad_nd", "masked_fill", "index_put"), (2,)),
    "where": (1, 2),
}
_ZEROS = ("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_strided")
_PRODUCTS = ("mul", "matmul", "mm", "bmm")


def definition_for(op: OpOverload, traced: Any) -> Definition | None:
    name, first = name_of(op), next(leaves(traced, Tensor))
    dtype = first.dtype.to_real() if first.is_complex() else first.dtype

    def zeros(*_: Any, **__: Any) -> Complex:
        return Complex(*(torch.zeros(first.shape, dtype=dtype, device=first.device) for _ in range(2)))

    def filled(value: Any) -> Complex:
        return _lifted(value).map(lambda x: torch.full(first.shape, x, dtype=dtype, device=first.device))

    def converted(x: Any, *_: Any, **__: Any) -> Any:
        if dtype == torch.bool:
            return (x.real != 0) | (x.imag != 0)
        parts = _lifted(x).map(lambda part: part.to(dtype, copy=name == "_to_copy"))
        return parts if first.is_complex() else parts.real

    if name in _LINEAR and first.is_complex() and op is not torch.ops.aten.view.dtype:
        return functools.partial(_linear, op, _LINEAR[name])
    if name in _PRODUCTS:
        return functools.partial(_product, torch.mul if name == "mul" else op)
    if name in _ZEROS:
        return zeros
    if name in ("to", "_to_copy", "type_as", "prims::convert_element_type"):
        return converted
    typed: dict[str, Definition] = {
        **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda *_, **__: filled(1)),
        **dict.fromkeys(("full", "full_like"), lambda _, value, **__: filled(value)),
        "scalar_tensor": lambda value, **_: filled(value),
    }
    return typed.get(name) or _OTHERS.get(name)


def _lifted(x: Any) -> Complex:
    if isinstance(x, Complex):
        return x
    if isinstance(x, complex):
        return Complex(x.real, x.imag)
    return Complex(x, torch.zeros_like(x) if torch.is_tensor(x) else 0)


def _linear(op: OpOverload, operands: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    args = tuple(map_leaves(x, _lifted) if at in operands else x for at, x in enumerate(args))
    if dtype := kwargs.get("dtype"):
        kwargs["dtype"] = dtype.to_real()

    def on(part: str) -> Any:
        return op(*map_leaves(args, lambda x: getattr(x, part) if isinstance(x, Complex) else x), **kwargs)

    real, imag = on("real"), on("imag")
    return Complex(real, imag) if torch.is_tensor(real) else list(map(Complex, real, imag))


def _product(times: Callable[[Any, Any], Tensor], a: Any, b: Any) -> Complex:
    if not isinstance(b, Complex | complex):
        return _lifted(a).map(lambda part: times(part, b))
    if not isinstance(a, Complex | complex):
        return _lifted(b).map(lambda part: times(a, part))
    a, b = _lifted(a), _lifted(b)
    return Complex(
        times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real)
    )


def _divide(a: Any, b: Any) -> Complex:
    """Both are scaled by the divisor's larger part first, so that its square cannot overflow."""
    if isinstance(b, complex):
        return _product(torch.mul, a, 1 / b)
    if not isinstance(b, Complex):
        return a.map(lambda part: part / b)
    scale = b.real.abs().maximum(b.imag.abs())
    c, d = b.real / scale, b.imag / scale
    return _product(torch.mul, a, Complex(c, -d)).map(lambda part: part / ((c * c + d * d) * scale))


def _abs(x: Complex) -> Tensor:
    return torch.hypot(x.real, x.imag)


def _angle(x: Complex) -> Tensor:
    return torch.atan2(x.imag, x.real)


def _polar(size: Tensor, angle: Tensor) -> Complex:
    return Complex(size * angle.cos(), size * angle.sin())


def _power(x: Any, exponent: Any) -> Complex:
    if not isinstance(x, Complex) or not isinstance(exponent, int | float):
        raise NotImplementedError("only a real number can be the exponent of a complex tensor")
    if exponent in (2, 3):
        return _product(torch.mul, x, x if exponent == 2 else _power(x, 2))
    return _polar(_abs(x) ** exponent, _angle(x) * exponent)


def _equal(a: Any, b: Any) -> Tensor:
    a, b = _lifted(a), _lifted(b)
    return (a.real == b.real) & (a.imag == b.imag)


def _transform(x: Any, axis: int, length: Any, outputs: Any, forward: bool) -> Complex:
    """`length` is that of the whole transform, whose further inputs are 0. It gives the first `outputs`."""
    real, imag = (x.real, x.imag) if isinstance(x, Complex) else (x, None)
    return Complex(*torch.ops.tritonexec.fourier(real, imag, axis, length, outputs, forward))


def _scaled(x: Complex, normalisation: int, lengths: Sequence[Any]) -> Complex:
    """0 leaves it, 1 divides by the square root of the count of elements, and 2 by the count."""
    count = math.prod(lengths)
    return x.map(lambda part: part / (count if normalisation == 2 else count**0.5)) if normalisation else x


def _real_to_complex(x: Tensor, axes: Sequence[int], normalisation: int, onesided: bool) -> Complex:
    length = x.shape[axes[-1]]
    half = _transform(x, axes[-1], length, length // 2 + 1 if onesided else length, True)
    return _scaled(_complex_to_complex(half, axes[:-1], 0, True), normalisation, [x.shape[i] for i in axes])


def _complex_to_complex(x: Complex, axes: Sequence[int], normalisation: int, forward: bool) -> Complex:
    for axis in axes:
        x = _transform(x, axis, x.real.shape[axis], x.real.shape[axis], forward)
    return _scaled(x, normalisation, [x.real.shape[axis] for axis in axes])


def _complex_to_real(x: Complex, axes: Sequence[int], normalisation: int, length: Any) -> Tensor:
    *others, axis = axes
    half = _complex_to_complex(x, others, 0, False).map(
        lambda part: part.movedim(axis, -1)[..., : length // 2 + 1]
    )
    # Each frequency but the first and the middle one also stands for its conjugate.
    frequency = torch.arange(half.real.shape[-1], device=half.real.device)
    weights = 1 + ((frequency > 0) & (2 * frequency < length))
    whole = _transform(half.map(lambda part: part * weights), -1, length, length, False)
    return _scaled(whole, normalisation, [length, *(x.real.shape[i] for i in others)]).real.movedim(-1, axis)


_OTHERS: dict[str, Definition] = {
    "_fft_c2c": _complex_to_complex,
    "_fft_c2r": _complex_to_real,
    "_fft_r2c": _real_to_complex,
    "abs": _abs,
    "angle": _angle,
    "complex": lambda real, imag: Complex(*(each.clone() for each in torch.broadcast_tensors(real, imag))),
    **dict.fromkeys(("conj_physical", "_conj_physical"), lambda x: Complex(x.real.clone(), -x.imag)),
    "div": _divide,
    "eq": _equal,
    "exp": lambda x: _polar(x.real.exp(), x.imag),
    "imag": lambda x: x.imag,
    "isfinite": lambda x: x.real.isfinite() & x.imag.isfinite(),
    "isnan": lambda x: x.real.isnan() | x.imag.isnan(),
    "log": lambda x: Complex(_abs(x).log(), _angle(x)),
    "ne": lambda a, b: ~_equal(a, b),
    "polar": _polar,
    "pow": _power,
    "real": lambda x: x.real,
    "reciprocal": lambda x: _divide(1, x),
    "sgn": lambda x: x.map(lambda part: (part / _abs(x)).where(_abs(x) != 0, 0)),
    "sqrt": lambda x: _power(x, 0.5),
    "square": lambda x: _power(x, 2),
}


def _fourier_results(real: Tensor, imag: Any, axis: int, length: Any, outputs: Any, forward: bool) -> Any:
    shape = [outputs if at == axis % real.ndim else size for at, size in enumerate(real.shape)]
    return real.new_empty(shape), real.new_empty(shape)


_LIBRARY = torch.library.Library("tritonexec", "FRAGMENT")
_LIBRARY.define(
    "fourier(Tensor real, Tensor? imag, int axis, SymInt length, SymInt outputs, bool forward) "
    "-> (Tensor, Tensor)"
)
torch.library.register_fake("tritonexec::fourier", _fourier_results, lib=_LIBRARY)
