"""Matrix products, in all of torch's spellings."""

from __future__ import annotations

import torch

from tritonexec.builder.arguments import broadcast_shapes
from tritonexec.builder.core import Value, op
from tritonexec.ir.primitives import Matmul
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.expr import Expr
from tritonexec.ir.symbolic.indices import product
from tritonexec.ir.types import compute_dtype


def multiply(a: Value, b: Value, bias: Value | None = None, dtype: torch.dtype | None = None) -> Value:
    """`a @ b` as `torch.matmul` has it, plus a bias for each column, rounded once to `dtype`."""
    problem = f"cannot multiply {a.node.type} by {b.node.type}"
    require(a.ndim and b.ndim and a.dtype == b.dtype, problem)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    depth, width = a.shape[-1], product(columns)
    require(depth == b.shape[-2 if columns else 0], problem)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if all(size == 1 for size in b.shape[:-2]):  # One right-hand matrix serves all rows, in one tall product.
        a, b = a.reshape((product(a.shape[:-1]), depth)), b.reshape((depth, width))
    else:
        a, b = a.expand((*batch, product(rows), depth)), b.expand((*batch, depth, width))
    biases = [] if bias is None else [bias.expand((*b.shape[:-2], width))]
    return a.builder.emit(Matmul(dtype or a.dtype), a, b, *biases).reshape((*batch, *rows, *columns))


def _multiply_add(addend: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    """`beta * addend + alpha * (a @ b)`, rounded once. With `beta` 0, NaN in the addend is not seen."""
    dtype, wide = a.dtype, compute_dtype(a.dtype)
    require(addend.dtype == dtype, f"cannot add {addend.node.type} to a product of {a.node.type}")
    if not dtype.is_floating_point:
        alpha, beta = int(alpha), int(beta)
    if alpha == beta == 1 and b.ndim > 1 and all(size == 1 for size in addend.shape[:-1]):
        return multiply(a, b, addend.flatten())
    result = multiply(a, b, dtype=wide)
    if alpha != 1:
        result = result * alpha
    if beta != 0:
        addend = addend.to(wide)
        if isinstance(beta, Expr):  # Only a run can tell whether it is 0.
            addend = addend.where(a.builder.full((), beta, torch.int64) != 0, 0)
        result = result + (addend if beta == 1 else addend * beta).expand(result.shape)
    return result.to(dtype)


def _require_ranks(a: Value, b: Value, *ranks: int) -> None:
    fits = (a.ndim, b.ndim) == ranks and a.shape[:-2] == b.shape[:-2]
    require(fits, f"needs operands of ranks {list(ranks)}, got {list(a.shape)} and {list(b.shape)}")


@op
def matmul(x: Value, other: Value) -> Value:
    return multiply(x, other)


@op
def dot(x: Value, other: Value) -> Value:
    _require_ranks(x, other, 1, 1)
    return multiply(x, other)


@op
def mv(x: Value, vec: Value) -> Value:
    _require_ranks(x, vec, 2, 1)
    return multiply(x, vec)


@op
def mm(x: Value, mat2: Value) -> Value:
    _require_ranks(x, mat2, 2, 2)
    return multiply(x, mat2)


@op
def bmm(x: Value, mat2: Value) -> Value:
    _require_ranks(x, mat2, 3, 3)
    return multiply(x, mat2)


@op
def outer(x: Value, vec2: Value) -> Value:
    _require_ranks(x, vec2, 1, 1)
    return x.unsqueeze(1) * vec2


@op
def addmv(x: Value, mat: Value, vec: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    _require_ranks(mat, vec, 2, 1)
    return _multiply_add(x, mat, vec, beta, alpha)


@op
def addmm(x: Value, mat1: Value, mat2: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    _require_ranks(mat1, mat2, 2, 2)
    return _multiply_add(x, mat1, mat2, beta, alpha)


@op
def baddbmm(x: Value, batch1: Value, batch2: Value, *, beta: float = 1, alpha: float = 1) -> Value:
    _require_ranks(batch1, batch2, 3, 3)
    return _multiply_add(x, batch1, batch2, beta, alpha)


@op
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    require(weight.ndim in (1, 2), f"the weight must be a matrix or a vector, got {weight.node.type}")
    weight = weight.transpose(0, -1)
    return multiply(x, weight) if bias is None else _multiply_add(bias, x, weight)
