"""Names a kernel's pointers and values for what they are. No name comes from a model's own text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from tritonexec.builder import OPS
from tritonexec.compiler import kernel as ir
from tritonexec.compiler.codegen.settings import Pointer


def identifier(op: str) -> str:
    """The kind of a source op, as part of a name."""
    return re.sub(r"[^A-Za-z0-9]+", "_", op).strip("_")[:40] or "op"


def pointer_names(kernel: ir.Kernel, pointers: Sequence[Pointer]) -> list[str]:
    written = dict.fromkeys(kernel.written_slots, "fault") | {store.slot: "out" for store in kernel.stores}
    counts: Counter[str] = Counter()
    names = []
    for slot, pointer in enumerate(pointers):
        stem = written.get(slot, "weight" if pointer.constant else "in")
        names.append(f"{stem}{counts[stem]}")
        counts[stem] += 1
    return names


def value_names(kernel: ir.Kernel, pointers: Sequence[Pointer]) -> list[str]:
    """For each instruction, the stem of its name. A load is named by its use, and a cast by its operand."""
    readers: dict[ir.Ref, tuple[ir.Instruction, int]] = {}  # The first one, looking through casts.
    for ref, instruction in reversed(list(enumerate(kernel.body))):
        for position, operand in enumerate(instruction.operands):
            is_cast = isinstance(instruction, ir.Convert) and ref in readers
            readers[operand] = readers[ref] if is_cast else (instruction, position)
    ops = _source_ops(kernel)
    names: list[str] = []
    for ref, instruction in enumerate(kernel.body):
        if isinstance(instruction, ir.Load):
            names.append(_load_name(pointers[instruction.slot].constant, *readers.get(ref, (None, 0))))
        elif isinstance(instruction, ir.Convert | ir.Checked):
            names.append(names[instruction.operands[0]])
        else:
            names.append(ops.get(ref) or _result_name(instruction))
    return names


def _source_ops(kernel: ir.Kernel) -> dict[ir.Ref, str]:
    """The instructions that give a source op's result, short of its rounding. Only our own op names count."""
    ops: dict[ir.Ref, str] = {}
    for ref, op in kernel.results:
        while isinstance(kernel.body[ref], ir.Convert):
            (ref,) = kernel.body[ref].operands
        if op.lower() in OPS and op != "to":
            ops.setdefault(ref, op.lower())
    return ops


def _load_name(is_constant: bool, reader: ir.Instruction | None, position: int) -> str:
    match reader:
        case ir.Attend():
            return ("query", "key", "value", "bias")[position]
        case ir.Lookup() if position == 0:
            return "index"
        case ir.Dot() if not is_constant:
            return ("lhs", "rhs")[position]
        case ir.Apply(function="add") if is_constant:
            return "bias"
        case ir.Apply(function="where") if position == 0:
            return "condition"
    return "weight" if is_constant else "input"


def _result_name(instruction: ir.Instruction) -> str:
    match instruction:
        case ir.Apply(function=function):
            return function.removeprefix("fast_")
        case ir.Accumulate(kind=kind):
            return f"row_{kind}"
        case ir.Sorted():
            return "sorted"
        case ir.Running(kind=kind):
            return f"cum{kind}"
        case ir.Dot():
            return "product"
        case ir.Attend():
            return "attention"
        case ir.Position():
            return "position"
        case ir.Choose():
            return "piece"
    return "constant"
