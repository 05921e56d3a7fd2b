"""Folds constant scales and shifts of a matmul's columns, such as a batch norm, into its weight and bias."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from tritonexec.compiler.passes.constants import (
    is_kept,
    private_weight,
    read,
    store,
    store_weight,
    supersede,
    trace,
    weight_of,
)
from tritonexec.compiler.rewriting import Replacements, function_of, replay, rewrite, sole_user, values_for
from tritonexec.ir.graph import Constant, Graph, Node
from tritonexec.ir.primitives import Cast, Expand, Full, Matmul, Permute, Reshape
from tritonexec.ir.symbolic.expr import Index
from tritonexec.ir.symbolic.indices import loop_index
from tritonexec.ir.types import FLOATS, compute_dtype

MAX_STEPS = 16


@dataclass(frozen=True)
class _Epilogue:
    """`end` is `a @ b * scale + shift`, seen through `views`. The tensors are float64, with one row."""

    end: Node
    scale: torch.Tensor
    shift: torch.Tensor
    views: tuple[Node, ...] = ()
    recipe: str = ""
    sources: tuple[Node, ...] = ()


def fold_epilogues(graph: Graph, precision: str | None = None) -> Graph:
    pending: dict[Node, Node] = {}

    def rule(node: Node, new: Replacements) -> Node | None:
        if isinstance(node.op, Matmul) and all(x.type.dtype in FLOATS for x in (node, *node.inputs)):
            weight = node.inputs[1]
            scalable = sole_user(graph, weight) is node and weight is not node.inputs[0]
            for may_scale in [True, False] if scalable and private_weight(graph, weight) else [False]:
                epilogue = _find(graph, node, may_scale)
                if epilogue and (folded := _fold(node, new[node].inputs, epilogue, precision)):
                    pending[epilogue.end] = folded
                    break
        return pending.pop(node, None)

    return rewrite(graph, rule)


def _find(graph: Graph, matmul: Node, may_scale: bool) -> _Epilogue | None:
    """Follows the result for as long as it has one user. The epilogue ends at the last scale or shift."""
    index = loop_index(matmul.type.shape)
    columns = (*index[:-2], 0, index[-1])
    one = torch.ones([1] * len(index), dtype=torch.float64)
    so_far: _Epilogue | None = _Epilogue(matmul, one, one * 0)
    if so_far and len(matmul.inputs) == 3:
        so_far = _step(so_far, "add", matmul.inputs[2], (*index[:-2], index[-1]), columns)
    found, stored = None, matmul.inputs[0].type.dtype
    for _ in range(MAX_STEPS):
        node = so_far and sole_user(graph, so_far.end)
        if not so_far or not node or node.device != matmul.device:
            break
        previous, so_far = so_far.end, replace(so_far, end=node)
        function = function_of(node)
        if isinstance(node.op, Reshape | Permute):
            index = node.op.result_index(index, previous.type.shape)
            so_far = replace(so_far, views=(*so_far.views, node))
        elif isinstance(node.op, Cast) and node.op.dtype in (stored, compute_dtype(stored)):
            found = so_far if found and node.op.dtype == stored else found
        elif function in ("add", "sub") or (may_scale and function in ("mul", "div")):
            is_first = node.inputs[0] is previous
            if not is_first and function in ("sub", "div"):
                break
            so_far = _step(so_far, function, node.inputs[is_first], index, columns)
            found = so_far or found
        else:
            break
    return found


def _step(
    epilogue: _Epilogue, function: str, operand: Node, index: Index, columns: Index
) -> _Epilogue | None:
    """Extends the epilogue, if the operand is a finite constant that is the same in every row."""
    value = read(operand, index, columns)
    if value is None:
        return None
    apply = getattr(torch, function)
    scale = apply(epilogue.scale, value.double()) if function in ("mul", "div") else epilogue.scale
    shift = apply(epilogue.shift, value.double())
    if not all(each.isfinite().all() for each in (value, scale, shift)):
        return None
    source, where = trace(operand, index)
    # A number's shape has the count of rows, which must stay out of the name for graphs to share the weight.
    is_number = isinstance(source.op, Full)
    recipe = f"{epilogue.recipe} {function} {value.item() if is_number else where}"
    sources = epilogue.sources if is_number else (*epilogue.sources, source)
    return replace(epilogue, scale=scale, shift=shift, recipe=recipe, sources=sources)


def _fold(
    matmul: Node, operands: tuple[Node, ...], epilogue: _Epilogue, precision: str | None
) -> Node | None:
    a, b = operands[:2]
    wide = compute_dtype(b.type.dtype)
    recipe = f"weight{epilogue.recipe}", [matmul.inputs[1], *epilogue.sources]
    if (epilogue.scale != 1).any() or is_kept(*recipe):
        rounded = _scaled(weight_of(matmul.inputs[1]), epilogue.scale, precision)
        if rounded is None:
            return None
        b = store_weight(matmul, rounded, *recipe)
        if epilogue.scale.all():
            scale = store(matmul, epilogue.scale, f"scale{epilogue.recipe}", epilogue.sources)
            scaled, factor = values_for(matmul, b, scale)
            supersede(matmul.inputs[1], (scaled.double() / factor).to(scaled.dtype).node)
    shift = epilogue.shift.squeeze(-2).to(wide)
    if not shift.isfinite().all():
        return None
    bias = store(epilogue.end, shift, f"bias{list(shift.shape)}{wide}{epilogue.recipe}", epilogue.sources)
    is_needed = isinstance(bias.op, Constant) or shift.any()
    biases = [matmul.derive(Expand((*b.type.shape[:-2], b.type.shape[-1])), bias)] if is_needed else []
    op = replace(matmul.op, dtype=epilogue.end.type.dtype)  # type: ignore[call-arg]
    return replay(epilogue.views, matmul.derive(op, a, b, *biases))


def _scaled(weight: torch.Tensor, scale: torch.Tensor, precision: str | None) -> torch.Tensor | None:
    """The scaled weight, unless it would overflow or underflow in the type that stores it."""
    stored = torch.float16 if (precision, weight.dtype) == ("float16", torch.float32) else weight.dtype
    exact, limits = weight.double() * scale, torch.finfo(stored)
    sizes = exact.abs()
    if stored == torch.float16:
        # Every trained layer has some subnormal weights, so each is judged by the largest of its column.
        sizes = sizes.amax(-2, keepdim=True)
    underflows = (sizes < limits.tiny) & (weight != 0) & (scale != 0)
    return exact.to(weight.dtype) if (sizes <= limits.max).all() and not underflows.any() else None
