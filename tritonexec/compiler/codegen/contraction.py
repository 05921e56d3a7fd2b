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


class ContractionEmitter(Emitter):
    def bind_batch(self, position: Dim, axes: Sequence[Var]) -> None:
        self.replace(dict(zip(axes, unflatten(position, [var.extent for var in axes]))))

    def count_products(self, multiply_adds: Dim, dtype: torch.dtype, tf32: bool) -> None:
        """A TF32 product runs at half the rate of a 16-bit one, and exact float32 takes three."""
        self.tensor_flops += 2 * multiply_adds * (1 if dtype != torch.float32 else 2 if tf32 else 6)

    def dot_operand(self, ref: Ref, shape: Shape, summed: Shape) -> Term:
        """A whole tile of an operand, with zeros past the end of the axis that is summed over."""
        value, inside = self.value(ref), self.mask(summed)
        loads_zeros = isinstance(self.body[ref], Load) and set(summed) - {"1"} <= set(value.shape)
        if inside is not None and not loads_zeros:
            zero = spelling.literal("0.0", self.body[ref].dtype)
            value = Term(f"tl.where({inside}, {broadcast(value, shape)}, {zero})", shape)
        return broadcast(value, shape)


def dot(a: object, b: object, total: object | None, dtype: torch.dtype, tf32: bool) -> str:
    # Three TF32 products on tensor cores keep float32's accuracy.
    precision = f', input_precision="{"tf32" if tf32 else "tf32x3"}"' if dtype == torch.float32 else ""
    return f"tl.dot({arguments(a, b, total)}{precision})"
