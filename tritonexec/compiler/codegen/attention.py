"""The template for flash attention. The blocks are (queries, keys, head channels, value channels).

A program walks the keys with a running maximum and sum, so the scores never reach memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tritonexec.compiler.codegen import spelling
from tritonexec.compiler.codegen.contraction import ContractionEmitter, dot
from tritonexec.compiler.codegen.settings import (
    Pointer,
    Tiles,
    block_count,
    interpreter_block,
    next_power_of_2,
)
from tritonexec.compiler.codegen.writer import Term
from tritonexec.compiler.kernel import Attend, Kernel
from tritonexec.ir.symbolic.algebra import ceil_div
from tritonexec.ir.symbolic.expr import Dim, upper
from tritonexec.ir.symbolic.indices import product, unflatten
from tritonexec.options import Target

_SCORES = ("M", "S")
_MINUS_INFINITY = 'float("-inf")'
_UNDERFLOW = 104  # In float32, `exp` of minus this is zero.


def interpreter_tiles(kernel: Kernel) -> Tiles:
    (*_, m, n), (s, k) = kernel.axes, kernel.inner
    return Tiles(
        (
            interpreter_block(m.extent, 16, 512),
            interpreter_block(s.extent, 16, 1024),
            *(next_power_of_2(v.extent, 16, 512) for v in (k, n)),
        )
    )


def gpu_tiles(kernel: Kernel, pointers: Sequence[Pointer], target: Target) -> list[Tiles]:
    (*batch, m, n), (s, k) = kernel.axes, kernel.inner
    step = next(each for each in kernel.body if isinstance(each, Attend))
    itemsize = kernel.body[step.operands[0]].dtype.itemsize
    most = 512 // itemsize
    depth = next_power_of_2(k.extent, 16, most if upper(k.extent) <= most else 64)
    # Triton 3.6's `ptxas` leaves a `wgmma` descriptor unwritten if the second product is the narrower one.
    width = next_power_of_2(n.extent, min(depth, 64), most)
    heads = upper(product([var.extent for var in batch]))
    rows = 64 if 2 * heads * block_count(m.extent, 64) >= target.sm_count else 16
    keys = 16384 // max(depth, width, 64) // itemsize // (itemsize // 2)
    keys = min(keys, 64) if rows == 64 and upper(s.extent) > keys else keys
    options = [
        (rows, keys, 4, 2),
        (80 - rows, keys, 4, 2),
        (128, min(keys, 64), 8, 3),
        (rows, keys // 2, 4, 3),
        (16, 16, 4, 1),
    ]
    return [
        Tiles(
            (next_power_of_2(m.extent, 16, rows), next_power_of_2(s.extent, 16, keys), depth, width),
            warps,
            stages,
        )
        for rows, keys, warps, stages in options
    ]


class AttentionEmitter(ContractionEmitter):
    def emit(self, tiles: Tiles) -> Dim:
        self.constants |= dict(zip("MSKN", tiles.blocks))
        (*batch, m, n), (self.s, self.k) = self.kernel.axes, self.kernel.inner
        parts = {ref: step for ref, step in enumerate(self.body) if isinstance(step, Attend)}
        self.step = next(iter(parts.values()))
        self.dtype = self.body[self.step.operands[0]].dtype
        counts = (
            product([var.extent for var in batch]),
            *(ceil_div(v.extent, self.constants[b]) for v, b in ((m, "M"), (n, "N"))),
        )
        head, row, column = unflatten(self.program(product(counts)), counts)
        self.bind_batch(head, batch)
        self.queries = self.tile(m, row * self.constants["M"], ("M", "1"))
        self.tile(n, column * self.constants["N"], ("1", "N"))
        self.wait_for_previous_kernel()
        self._walk_keys((row + 1) * self.constants["M"])
        for ref, step in parts.items():
            result = {"max": self.row_max, "sum": self.row_sum}.get(step.op.part) or self._normalised()
            self.define(ref, result.text, result.shape)
        for store in self.kernel.stores:
            self.store(store)
        return product(counts)

    def _normalised(self) -> Term:
        op, row_sum = self.step.op, self.row_sum
        if op.clears_nan:
            return Term(f"tl.where({row_sum} > 0, {self.acc} / {row_sum}, 0.0)", self.acc.shape)
        divisor = f"tl.where({row_sum} == 0, 1.0, {row_sum})" if op.safe else row_sum
        return Term(f"{self.acc} / {divisor}", self.acc.shape)

    def _walk_keys(self, queries_end: Dim) -> None:
        op, end = self.step.op, self.bound(self.s.extent)
        if op.causal:
            end = f"tl.minimum({end}, {self.index(queries_end)})"
        self.hoist(self.step.operands, self.kernel.inner)
        query = self._query(0) if upper(self.k.extent) <= self.constants["K"] else None
        self.row_max = self.let("row_max", f"tl.full((M, 1), {_MINUS_INFINITY}, tl.float32)", ("M", "1"))
        self.row_sum = self.let("row_sum", "tl.zeros((M, 1), tl.float32)", ("M", "1"))
        self.acc = self.let("acc", "tl.zeros((M, N), tl.float32)", ("M", "N"))
        start = self.name("start")
        with self.scope(f"for {start} in range(0, {end}, S):"):
            with self.scope():
                scores = self._scores(query, start)
            self._accumulate(scores, start)
        if op.causal and op.hidden_score > -math.inf:
            self._walk_skipped_keys(ceil_div(queries_end, self.constants["S"]) * self.constants["S"])

    def _walk_skipped_keys(self, first: Dim) -> None:
        """Under a mild fill, future keys have weight in a row whose own scores are as low. That is rare."""
        fill, start = self.step.op.hidden_score, self.name("start")
        has_weight = f"tl.max(({self.row_max} - ({fill!r}) < {_UNDERFLOW}).to(tl.int32))"
        end = self.let("end", f"{has_weight} * {self.index(self.s.extent).operand}")
        with self.scope(f"for {start} in range({self.bound(first)}, {end}, S):"):
            with self.scope():
                self.tile(self.s, start, ("1", "S"))
                scores = self.let("scores", f"tl.full((M, S), {fill!r}, tl.float32)", _SCORES)
                self._hide(scores, [self.mask(("1", "S"))], -math.inf)
            self._accumulate(scores, start)

    def _accumulate(self, scores: Term, start: str) -> None:
        """One step of the online softmax."""
        row_max, row_sum, acc = self.row_max, self.row_sum, self.acc
        new_max = self.let("new_max", f"tl.maximum({row_max}, tl.max({scores}, 1, keep_dims=True))")
        shift = self.let("shift", f"tl.where({new_max} == {_MINUS_INFINITY}, 0.0, {new_max})")
        weights = self.let(
            "weights", spelling.cast(f"tl.exp({scores} - {shift})", self.step.dtype, self.dtype)
        )
        rounded = spelling.cast(weights.text, self.dtype, self.step.dtype)  # As the product sees them.
        rescale = self.let("rescale", f"tl.exp({row_max} - {shift})")
        self.line(f"{row_sum} = {row_sum} * {rescale} + tl.sum({rounded}, 1, keep_dims=True)")
        self.tile(self.s, start, ("S", "1"))
        values = self.dot_operand(self.step.operands[2], ("S", "N"), ("S", "1"))
        self.line(f"{acc} = {dot(weights, values, f'{acc} * {rescale}', self.dtype, self.step.op.tf32)}")
        self.line(f"{row_max} = {new_max}")

    def _query(self, start: int | str) -> Term:
        with self.scope():
            self.tile(self.k, start, ("1", "K"))
            query = self.dot_operand(self.step.operands[0], ("M", "K"), ("1", "K"))
            return query if query.text.isidentifier() else self.let("query", query.text, query.shape)

    def _product(self, query: Term, start: int | str, acc: Term | None) -> str:
        with self.scope():
            self.tile(self.k, start, ("K", "1"))
            keys = self.dot_operand(self.step.operands[1], ("K", "S"), ("K", "1"))
            return dot(query, keys, acc, self.dtype, self.step.op.tf32)

    def _scores(self, query: Term | None, start: str) -> Term:
        op, (_, _, _, *bias) = self.step.op, self.step.operands
        keys = self.tile(self.s, start, ("1", "S"))
        if query is not None:
            scores = self.let("scores", self._product(query, 0, None), _SCORES)
        else:  # The head is too wide for shared memory, so it takes a loop of its own.
            scores = self.let("scores", "tl.zeros((M, S), tl.float32)", _SCORES)
            with self.scope(f"for channel in range(0, {self.index(self.k.extent)}, K):"):
                self.line(f"{scores} = {self._product(self._query('channel'), 'channel', scores)}")
        self.line(f"{scores} *= {spelling.number(repr(float(op.scale)))}")
        if op.cap is not None:
            self.line(f"{scores} = libdevice.tanh({scores}) * {spelling.number(repr(float(op.cap)))}")
        for ref in bias:
            added = spelling.cast(self.value(ref).text, self.body[ref].dtype, self.step.dtype)
            biased = f"{scores} + {added}"
            self.line(
                f"{scores} = "
                + (f"tl.where({added} <= {op.fill!r}, {added}, {biased})" if op.fills else biased)
            )
        is_past = Term(f"({keys} <= {self.queries})", _SCORES) if op.causal else None
        if op.hidden_score > -math.inf:
            self._hide(scores, [is_past], op.hidden_score)
            is_past = None
        self._hide(scores, [self.mask(("1", "S")), is_past], -math.inf)
        return scores

    def _hide(self, scores: Term, conditions: Sequence[Term | None], fill: float) -> None:
        if (seen := self.conjunction([each for each in conditions if each])) is not None:
            self.line(f"{scores} = tl.where({seen}, {scores}, {spelling.number(repr(fill))})")
