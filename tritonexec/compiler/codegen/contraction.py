"""What the tensor-core templates share."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonexec.compiler.codegen import spelling
from tritonexec.compiler.codegen.emitter import Emitter
from tritonexec.compiler.codegen.writer import Shape, Term, arguments, broadcast
from tritonexec.compiler.kernel import Load, Ref
from tritonexec.ir.symbolic.expr import Dim, Var
from tritonexec.ir.symbolic.indices import unflatten
from tritonexec.ir.types import FLOAT8


class ContractionEmitter(Emitter):
    def bind_batch(self, position: Dim, axes: Sequence[Var]) -> None:
        self.replace(dict(zip(axes, unflatten(position, [var.extent for var in axes]))))

    def count_products(self, multiply_adds: Dim, dtype: torch.dtype, tf32: bool) -> None:
        """Tensor cores take twice as long for a type twice as wide. Exact float32 takes three products."""
        self.tensor_flops += (
            multiply_adds * dtype.itemsize * (3 if dtype == torch.float32 and not tf32 else 1)
        )

    def dot_operand(self, ref: Ref, shape: Shape, summed: Shape) -> Term:
        """A whole tile of an operand, with zeros past the end of the axis that is summed over."""
        value, inside = self.value(ref), self.mask(summed)
        loads_zeros = isinstance(self.body[ref], Load) and set(summed) - {"1"} <= set(value.shape)
        if inside is not None and not loads_zeros:
            zero = spelling.literal("0", self.body[ref].dtype)
            value = Term(f"tl.where({inside}, {broadcast(value, shape)}, {zero})", shape)
        return broadcast(value, shape)


def dot(a: object, b: object, total: object | None, dtype: torch.dtype, tf32: bool) -> str:
    # Three TF32 products on tensor cores keep float32's accuracy.
    precision = f', input_precision="{"tf32" if tf32 else "tf32x3"}"' if dtype == torch.float32 else ""
    if dtype in FLOAT8:  # sm_90 adds these with 14 bits, so each step's sum is moved to a true float32.
        a, b, precision = *(spelling.as_number(str(x), dtype) for x in (a, b)), ", max_num_imprecise_acc=32"
    precision = ", out_dtype=tl.int32" if dtype == torch.int8 else precision
    return f"tl.dot({arguments(a, b, total)}{precision})"
