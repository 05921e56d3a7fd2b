"""Emits a kernel's loads, arithmetic and stores. Every template goes through it, and none indexes memory."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from tritonexec.compiler import kernel as ir
from tritonexec.compiler.codegen import division, formulas, names, spelling
from tritonexec.compiler.codegen.domain import run_length
from tritonexec.compiler.codegen.settings import Pointer
from tritonexec.compiler.codegen.writer import (
    Shape,
    Term,
    Writer,
    arguments,
    broadcast,
    common_shape,
)
from tritonexec.compiler.kernel import Guards, Kernel, Ref, Store
from tritonexec.ir.primitives import FUNCTIONS
from tritonexec.ir.symbolic.algebra import ceil_div, minimum, substitute
from tritonexec.ir.symbolic.expr import Dim, Var, variables, variables_of

_CALL = re.compile(r"[\w.]+\([^()]*\)")  # Such an expression needs no parentheses before a cast.
_ATOMICS = {"sum": "tl.atomic_add", "max": "tl.atomic_max", "min": "tl.atomic_min"}


class Emitter(Writer):
    def __init__(self, kernel: Kernel, pointers: Sequence[Pointer], wide: bool, dependent: bool) -> None:
        super().__init__(wide)
        self.kernel, self.body, self.pointers = kernel, kernel.body, pointers
        self.dependent = dependent
        self.trips: Dim = 1  # These two describe the work, as `Launch` has them.
        self.tensor_flops: Dim = 0
        self.pointer_names = names.pointer_names(kernel, pointers)
        self.value_names = names.value_names(kernel, pointers)
        self.taken_names.update(self.pointer_names)
        self._may_touch_memory = not dependent
        self._sole_casts = _sole_casts(kernel)
        self._inner: list[frozenset[Var]] = []
        for each in self.body:
            used = frozenset(
                var for var in kernel.inner if any(var in variables(x) for x in each.expressions)
            )
            used = used.union(*(self._inner[ref] for ref in each.operands))
            if isinstance(each, ir.Aggregate):
                used = frozenset(kernel.inner if isinstance(each, ir.Running) else ())
            self._inner.append(used)

    def varies(self, ref: Ref) -> frozenset[Var]:
        """The inner loop variables that the value depends on."""
        return self._inner[ref]

    def value(self, ref: Ref) -> Term:
        """Emits what `ref` needs. The template has defined the aggregates among that."""
        self._emit_all(self.missing([ref]))
        return self._operand(ref)

    def define(self, ref: Ref, text: str, shape: Shape) -> Term:
        """Makes `text` the value of the instruction, under that one's name."""
        self.known[ref] = (
            Term(text, shape) if text.isidentifier() else self.let(self.value_names[ref], text, shape)
        )
        return self.known[ref]

    def missing(self, refs: Iterable[Ref]) -> list[Ref]:
        """The instructions that these values need and that no open scope has computed, in order."""
        return self.kernel.behind(refs, self.known)

    def hoist(self, refs: Iterable[Ref], loops: Collection[Var]) -> None:
        """Emits the parts of these values that stay the same throughout the loops."""
        self._emit_all([ref for ref in self.missing(refs) if self._inner[ref].isdisjoint(loops)])

    def wait_for_previous_kernel(self, early: Iterable[Ref] = ()) -> None:
        """Under dependent launch, loads the constants among `early`, and then waits.

        The previous kernel may still be running until then, on any part of the arena.
        """
        if not self._may_touch_memory:
            for ref in early:
                load = self.body[ref]
                if isinstance(load, ir.Load) and self.pointers[load.slot].constant and not load.operands:
                    used = variables_of(Var, *map(self.resolve, load.expressions))
                    if all(var in self.known for var in used):
                        self.value(ref)
            self.line("gdc_wait()")
            self.line("gdc_launch_dependents()")
            self._may_touch_memory = True

    @contextmanager
    def each_tile(self, total: Dim, persistent_programs: int, hints: str = "") -> Iterator[Var]:
        """The number of a program's one tile, or for persistent programs a loop over their shares of all."""
        if not persistent_programs:
            yield self.program(total)
            return
        self.wait_for_previous_kernel()
        bounds = arguments("tl.program_id(0)", self.index(total), persistent_programs, hints or None)
        with self.scope(f"for tile in tl.range({bounds}):"):
            tile = Var("tile", total)
            self.known[tile] = Term(f"tl.cast(tile, {self.index_type})" if self.wide else "tile")
            yield tile
        self.trips *= ceil_div(total, persistent_programs)

    @staticmethod
    def programs_for(total: Dim, persistent_programs: int) -> Dim:
        return minimum(total, persistent_programs) if persistent_programs else total

    def sharers(self, ref: Ref, shape: Shape) -> int:
        """How many elements of a tile of this shape read each element of the value."""
        own = self.known[ref].shape
        return math.prod(self.constants[block] for block in shape if block != "1" and block not in own)

    def pointer(self, slot: int) -> str:
        """The one way to name a buffer, so nothing but a constant can be touched before the wait."""
        assert self._may_touch_memory or self.pointers[slot].constant, "memory is used before the wait"
        return self.pointer_names[slot]

    def store(self, store: Store, everywhere: Shape = ()) -> None:
        """`everywhere` is the whole tile, which a scatter covers even if its address does not."""
        value = self.value(store.value)
        checks = [self.value(ref) for ref in store.lookups]
        extent = Term("", everywhere if store.lookups else ())
        self.write(store, value, [*self.conditions(store.guards), *checks], extent)

    def write(self, store: Store, value: Term, conditions: Sequence[Term], extent: Term) -> None:
        address, mask = self.address(store.slot, store.offset, conditions, value, extent)
        if store.combine:
            self.line(f'{_ATOMICS[store.combine]}({arguments(address, value, mask)}, sem="relaxed")')
        else:
            self.line(f"tl.store({arguments(address, value, mask)})")

    def read(self, load: ir.Load) -> Term:
        """An expression that loads the tile."""
        # Neighbours may share a packed word or a group's scale. Triton would load it again for each of them.
        var = None if load.guards or any(map(self.varies, load.operands)) else self.inner_tile()
        if var is None or (repeats := run_length(self.resolve(load.offset), var, self.block_of(var))) == 1:
            return self._read_each(load)
        shape = self.known[var].shape
        with self.once_a_run(var, repeats):
            once = self._read_each(load)
            once = self.let("shared", once.text, once.shape)
        whole = tuple(own if own != "1" else other for own, other in zip(shape, once.shape))
        flip = ".T" * (shape[-1] == "1")
        return Term(f"tx_repeat({once}{flip}, {repeats}){flip}", whole)

    def inner_tile(self) -> Var | None:
        """The variable whose tile runs along the kernel's one inner loop, while that loop is open."""
        used = variables_of(Var, *map(self.resolve, self.kernel.inner)) if len(self.kernel.inner) == 1 else ()
        return next((var for var in used if (var, "start") in self.known), None)

    def block_of(self, var: Var) -> int:
        return math.prod(self.constants[block] for block in self.known[var].shape if block != "1")

    @contextmanager
    def once_a_run(self, var: Var, length: int) -> Iterator[None]:
        """Thins the tile of `var` to the first of each `length` neighbours."""
        shape, start = self.known[var].shape, self.known[var, "start"]
        (block,) = set(shape) - {"1"}
        self.constants[runs := f"{block}_BY_{length}"] = self.constants[block] // length
        run = Var(f"{var.name}_run", ceil_div(var.extent, length))
        with self.scope():
            first = "0" if start.text == "0" else f"{start.operand} // {length}"
            self.tile(run, first, tuple(runs if each == block else each for each in shape))
            firsts = {var: run * length}
            self.replace(
                firsts | {each: substitute(self.resolve(each), firsts) for each in self.kernel.inner}
            )
            yield

    def _read_each(self, load: ir.Load) -> Term:
        address, mask = self.address(load.slot, load.offset, self.conditions(load.guards))
        hint = f'eviction_policy="{policy}"' if (policy := self.eviction_policy(load)) else None
        return Term(f"tl.load({arguments(address, mask, mask and 0, hint)})", address.shape)

    def eviction_policy(self, load: ir.Load) -> str | None:
        """Tells the caches whether the data will be read again."""
        return None

    def address(
        self, slot: int, offset: Dim, conditions: Sequence[Term], *more: Term
    ) -> tuple[Term, Term | None]:
        position = self.index(offset)
        shape = common_shape(position, *conditions, *more)
        text = self.pointer(slot) + f" + {position.operand}" * (position.text != "0")
        return broadcast(Term(text, position.shape), shape), self.mask(shape, conditions)

    def _emit_all(self, refs: Sequence[Ref]) -> None:
        wanted = set(refs)
        for ref in refs:
            instruction = self.body[ref]
            if isinstance(instruction, ir.Literal):  # Those are spelled where they are used.
                continue
            term = self._expression(instruction)
            if self._sole_casts.get(ref) not in wanted:
                self.define(ref, term.text, term.shape)
            elif isinstance(instruction, ir.Apply) and not _CALL.fullmatch(term.text):
                self.known[ref] = Term(f"({term})", term.shape)
            else:
                self.known[ref] = term

    def _operand(self, ref: Ref) -> Term:
        instruction = self.body[ref]
        if isinstance(instruction, ir.Literal):
            return Term(spelling.literal(instruction.spelling, instruction.dtype))
        return self.known[ref]

    def _expression(self, instruction: ir.Instruction) -> Term:
        operands = [self._operand(ref) for ref in instruction.operands]
        match instruction:
            case ir.Load():
                return self.read(instruction)
            case ir.Position(value=value):
                position = self.index(value)
                return Term(f"tl.cast({position}, tl.int64)", position.shape)
            case ir.Apply():
                return self._apply(instruction, operands)
            case ir.Convert(bitwise=True, dtype=dtype):
                return Term(f"{operands[0]}.to({spelling.type_name(dtype)}, bitcast=True)", operands[0].shape)
            case ir.Convert(dtype=dtype):
                source = self.body[instruction.operands[0]].dtype
                return Term(spelling.cast(operands[0].text, source, dtype), operands[0].shape)
            case ir.Choose(guards=guards):
                if (test := self.conjunction(self.conditions(guards))) is None:
                    return operands[0]
                a, b, *_ = operands
                return Term(f"tl.where({test}, {a}, {b})", common_shape(test, a, b))
            case ir.Lookup():
                return self._look_up(instruction, operands[0], instruction.guards)
            case ir.Checked():
                return operands[0]
        raise AssertionError(f"{instruction} is used outside its loop")

    def template(self, apply: ir.Apply) -> str:
        if apply.function in formulas.SPELLINGS:
            return formulas.SPELLINGS[apply.function]
        template = FUNCTIONS[apply.function].spelling(self.body[apply.operands[-1]].dtype)
        assert template is not None
        return template

    def _apply(self, apply: ir.Apply, operands: list[Term]) -> Term:
        if (
            apply.function == "div"
            and apply.dtype == torch.float32
            and (quotient := self._shared_division(apply))
        ):
            return Term(quotient, common_shape(*operands))
        template, texts = self.template(apply), [each.text for each in operands]
        literals = {
            i: x for i, ref in enumerate(apply.operands) if isinstance(x := self.body[ref], ir.Literal)
        }
        if len(operands) == 2 and len(literals) == 1:
            ((position, literal),) = literals.items()
            # Beside an operator, a bare number takes the other operand's type.
            if f"{{{position}}}" in template.split() and spelling.is_plain(literal.spelling, literal.dtype):
                texts[position] = literal.spelling
        return Term(template.format(*texts), common_shape(*operands))

    def _shared_division(self, apply: ir.Apply) -> str | None:
        """The quotient by way of a reciprocal, if the divisor is a number or many elements share it."""
        (dividend, divisor), source = map(self._operand, apply.operands), self.body[apply.operands[1]]
        if isinstance(source, ir.Literal):
            return division.by_constant(dividend.text, float(source.spelling))
        if self.sharers(apply.operands[1], common_shape(dividend, divisor)) < division.MIN_SHARERS:
            return None
        if (key := ("reciprocal", apply.operands[1])) not in self.known:
            parts = ", ".join(map(self.name, ("scale", "high", "low")))
            self.line(f"{parts} = tx_reciprocal({divisor})")
            self.known[key] = Term(parts)
        return f"tx_scaled_times_reciprocal({dividend}, {self.known[key]})"

    def _look_up(self, lookup: ir.Lookup, value: Term, guards: Guards) -> Term:
        dtype = self.body[lookup.operands[0]].dtype
        if dtype.itemsize < 4:
            value = self.let("index", spelling.cast(value.text, dtype, torch.int32), value.shape)
        self.note_range(lookup.var)
        if lookup.slot is None:
            self.known[lookup.var] = self.let("j", f"{value}.to({self.index_type})", value.shape)
            return Term("True")
        valid = self.let(
            "valid", f"({value} >= 0) & ({value} < {self.index(lookup.var.extent)})", value.shape
        )
        self.known[lookup.var] = self.let(
            "j", f"tl.where({valid}, {value}, 0).to({self.index_type})", value.shape
        )
        wanted = self.mask(valid.shape, self.conditions(guards))
        failed = Term(f"({valid} == 0)" + f" & {wanted}" * bool(wanted), common_shape(valid, wanted))
        self.line(f"tl.store({broadcast(Term(self.pointer(lookup.slot)), failed.shape)}, 1, {failed})")
        return valid


def _sole_casts(kernel: Kernel) -> dict[Ref, Ref]:
    """The values that only a cast reads, with that cast. They share a line, of two casts at most."""
    uses = Counter(ref for each in kernel.body for ref in each.operands)
    uses.update(store.value for store in kernel.stores)
    found: dict[Ref, Ref] = {}
    for ref, instruction in enumerate(kernel.body):
        if isinstance(instruction, ir.Convert) and uses[operand := instruction.operands[0]] == 1:
            source = kernel.body[operand]
            is_first_cast = isinstance(source, ir.Convert) and not (
                source.operands[0] in found and isinstance(kernel.body[source.operands[0]], ir.Convert)
            )
            if is_first_cast or isinstance(source, ir.Load | ir.Apply):
                found[operand] = ref
    return found
