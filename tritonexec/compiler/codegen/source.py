"""Picks a kernel's template, and wraps what it emits into a module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tritonexec.compiler.codegen import attention, attention_tiles, matmul, matmul_tiles, pointwise, reduction
from tritonexec.compiler.codegen.emitter import Emitter
from tritonexec.compiler.codegen.formulas import with_cheaper_formulas
from tritonexec.compiler.codegen.helpers import helpers_for
from tritonexec.compiler.codegen.names import identifier
from tritonexec.compiler.codegen.peepholes import with_masked_inserts, with_multiply_adds
from tritonexec.compiler.codegen.settings import Pointer, Tiles
from tritonexec.compiler.kernel import Kernel, Template
from tritonexec.ir.symbolic.expr import Dim, Symbol
from tritonexec.options import Target
from tritonexec.plan import Code, Parameter, pointer_type

_TEMPLATES: dict[Template, tuple[Any, Any]] = {
    Template.POINTWISE: (pointwise, pointwise.PointwiseEmitter),
    Template.REDUCTION: (reduction, reduction.ReductionEmitter),
    Template.MATMUL: (matmul_tiles, matmul.MatmulEmitter),
    Template.ATTENTION: (attention_tiles, attention.AttentionEmitter),
}
_IMPORTS = {
    "libdevice.": "from triton.language.extra import libdevice",
    "gdc_wait(": "from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait",
}
_OPS_IN_NAME = 4


@dataclass(frozen=True)
class Generated:
    """The kernel's parameters are its slots, in order, and then `sizes`."""

    code: Code
    sizes: tuple[Symbol, ...]
    programs: Dim
    trips: Dim = 1
    tensor_flops: Dim = 0


def candidates(kernel: Kernel, pointers: Sequence[Pointer], target: Target | None) -> list[Tiles]:
    """Ways to run `kernel`, the likeliest first. With no target, the one that suits the interpreter."""
    template, _ = _TEMPLATES[kernel.template]
    if target is None:
        return [template.interpreter_tiles(kernel)]
    return list(dict.fromkeys(template.gpu_tiles(kernel, pointers, target)))


def generate(kernel: Kernel, pointers: Sequence[Pointer], tiles: Tiles, dependent: bool = False) -> Generated:
    kernel = with_masked_inserts(with_multiply_adds(with_cheaper_formulas(kernel)))
    for wide in (False, True):
        emitter = _TEMPLATES[kernel.template][1](kernel, pointers, wide, dependent)
        programs = emitter.emit(tiles)
        if not emitter.needs_wide:
            break
    ops = _identifiers(kernel.source_ops)
    name = "_".join([kernel.template.value, *_identifiers(kernel.main_ops)[:_OPS_IN_NAME]])
    parameters = [
        *(Parameter(n, pointer_type(p.dtype), p.aligned) for n, p in zip(emitter.pointer_names, pointers)),
        *(Parameter(size.text, "i64" if wide else "i32") for size in emitter.sizes.values()),
    ]
    code = Code(
        name,
        _module(name, ops, parameters, emitter),
        tuple(parameters),
        tuple(emitter.constants.items()),
        tiles.num_warps,
        tiles.num_stages,
        dependent,
        # A product that is rounded for one reader and fused into another's add is two different values:
        # `exp(x * c - max(x * c))` could overflow. Dots and libdevice have explicit multiply-adds anyway.
        contract=False,
    )
    return Generated(code, tuple(emitter.sizes), programs, emitter.trips, emitter.tensor_flops)


def _identifiers(ops: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(identifier, ops)))


def _module(name: str, ops: Sequence[str], parameters: Sequence[Parameter], emitter: Emitter) -> str:
    signature = [
        *(each.name for each in parameters),
        *(f"{block}: tl.constexpr" for block in emitter.constants),
    ]
    body = "\n".join(emitter.lines)
    functions = "\n\n\n".join(
        [*helpers_for(body), f"@triton.jit\ndef {name}({', '.join(signature)}):\n{body}"]
    )
    imports = [
        "import triton",
        "import triton.language as tl",
        *(v for k, v in _IMPORTS.items() if k in functions),
    ]
    return "\n".join([f"# {', '.join(ops)}", *imports, "", "", functions, ""])
