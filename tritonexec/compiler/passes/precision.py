"""Trades accuracy for speed inside a graph. The types of inputs, outputs and state stay.

Under a half precision each float has a wide form, for arithmetic, and a narrow one, for the tensor cores. A
*rounded* value's wide form is a cast of its narrow one, which tells fusion that it may store the narrow one.
Only what a half model would also hold is rounded: weights, the operands and results of matmuls and attention,
and the sums of those. So masks, epsilons and the insides of norms and activations keep float32, even in a
source that spells them out in the half type.
"""

from __future__ import annotations

import dataclasses
import math

import torch

from tritonexec.compiler.passes.constants import store
from tritonexec.compiler.rewriting import Replacements, function_of, number, rewrite
from tritonexec.errors import UnsupportedError
from tritonexec.ir.graph import Constant, Graph, Node
from tritonexec.ir.primitives import Attention, Cast, Concat, Gather, Matmul, Pad, Pointwise, Reduce, View

_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_MOVING = View | Pad | Concat | Gather
MODEST = 256  # A constant with larger elements may be a mask.


def lower_precision(graph: Graph, precision: str | None) -> Graph:
    if precision in _HALVES:
        return rewrite(graph, _Halving(graph, _HALVES[precision]).rule)
    if precision not in (None, "tf32"):
        raise UnsupportedError(f"there is no precision {precision!r}: give 'tf32', 'float16' or 'bfloat16'")
    return rewrite(graph, _allow_tf32) if precision else graph


def _allow_tf32(node: Node, new: Replacements) -> Node | None:
    operands = new[node].inputs
    if isinstance(node.op, Matmul | Attention) and _factors(node) and operands[0].type.dtype == torch.float32:
        return node.derive(dataclasses.replace(node.op, tf32=True), *operands)
    return None


def _factors(node: Node) -> tuple[Node, ...]:
    """The operands that go to the tensor cores. An outer product, as in RoPE's angles, has none."""
    if isinstance(node.op, Matmul) and node.inputs[0].type.shape[-1] != 1:
        return node.inputs[:2]
    return node.inputs[:3] if isinstance(node.op, Attention) else ()


class _Halving:
    def __init__(self, graph: Graph, half: torch.dtype) -> None:
        self.results, self.half = graph.results, half
        self.wide: dict[Node, Node] = {}
        self.narrow: dict[Node, Node] = {}
        self.rounded: set[Node] = set()
        self.modest: set[Node] = set()  # Rounded values, and constants that are safe to add to them.
        self.unfit: set[Node] = set()  # Constants that the half type cannot hold.
        self.wanted: set[Node] = set()  # What tensor cores read, and tables that are looked up.
        for node in reversed(graph.nodes):
            self.wanted.update(_factors(node))
            if isinstance(node.op, _MOVING) and node in self.wanted:
                self.wanted.update(node.inputs)
            if (
                isinstance(node.op, Gather)
                and isinstance(node.inputs[0].op, Constant)
                and node.inputs[0].type.rank > 1
            ):
                self.wanted.add(node.inputs[0])

    def rule(self, node: Node, new: Replacements) -> Node | None:
        operands = new[node].inputs
        if node.type.dtype not in (torch.float32, self.half):
            return None
        wide = [self.wide.get(old, new) for old, new in zip(node.inputs, operands)]
        narrow = [self.narrow.get(old, new) for old, new in zip(node.inputs, operands)]
        factors = _factors(node)
        if isinstance(node.op, Constant):
            self._hold(node, self._constant(node, node.op.tensor))
        elif isinstance(node.op, _MOVING):
            self._move(node, wide, narrow)
        elif isinstance(node.op, Pointwise | Reduce | Cast):
            value = node.derive(Cast(torch.float32) if isinstance(node.op, Cast) else node.op, *wide)
            self._hold(node, _cast(node, value, self.half) if self._may_round(node) else value)
        elif factors and factors[0].type.dtype == torch.float32 and self.unfit.isdisjoint(factors):
            rounds = isinstance(node.op, Matmul) and node not in self.results
            op = dataclasses.replace(node.op, dtype=self.half) if rounds else node.op  # type: ignore[call-arg]
            self._hold(node, node.derive(op, *narrow[: len(factors)], *operands[len(factors) :]))
        else:
            self._hold(node, new[node])
            if torch.finfo(self.half).max < abs(number(node) or 0) < math.inf:
                self.unfit.add(node)
        return self.wide[node] if node.type.dtype == torch.float32 else self.narrow[node]

    def _hold(self, node: Node, value: Node) -> None:
        self.wide[node], self.narrow[node] = _cast(node, value, torch.float32), _cast(node, value, self.half)
        if value.type.dtype == self.half and number(value) is None:
            self.rounded.add(node)
            self.modest.add(node)

    def _constant(self, node: Node, tensor: torch.Tensor) -> Node:
        largest, limits = tensor.nan_to_num(0, 0, 0).abs_().max().item(), torch.finfo(self.half)
        if not limits.tiny <= largest <= limits.max:
            self.unfit.add(node)
        elif node in self.wanted and tensor.dtype != self.half:
            return store(node, tensor.to(self.half), str(self.half), [node])
        elif largest <= MODEST:
            self.modest.add(node)
        return node

    def _move(self, node: Node, wide: list[Node], narrow: list[Node]) -> None:
        moved = [each for each in node.inputs if each in self.wide]
        self.wide[node], self.narrow[node] = node.derive(node.op, *wide), node.derive(node.op, *narrow)
        if all(map(self._is_exact, moved)):
            self._hold(node, self.narrow[node])
        if self.modest.issuperset(moved):
            self.modest.add(node)
        if not self.unfit.isdisjoint(moved):
            self.unfit.add(node)

    def _is_exact(self, node: Node) -> bool:
        return node in self.rounded or number(node) in (0, -math.inf)

    def _may_round(self, node: Node) -> bool:
        function = function_of(node)
        if node in self.results and node.type.dtype == torch.float32:
            return False
        selects = function in ("maximum", "minimum") or (
            isinstance(node.op, Reduce) and node.op.kind == "max"
        )
        if selects and all(map(self._is_exact, node.inputs)):
            return True
        if function in ("add", "sub") and self.modest.issuperset(node.inputs):
            return True
        return node in self.wanted and (function is not None or node.type.dtype == self.half)


def _cast(like: Node, value: Node, dtype: torch.dtype) -> Node:
    return value if value.type.dtype == dtype else like.derive(Cast(dtype), value)
