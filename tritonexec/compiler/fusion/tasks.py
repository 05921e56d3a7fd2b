"""What fusion hands on: kernels and opaque steps, in order, on buffers."""

from __future__ import annotations

from dataclasses import dataclass

from tritonexec.compiler.kernel import Kernel, Load, Store
from tritonexec.ir.graph import Origin
from tritonexec.ir.primitives import Opaque
from tritonexec.ir.symbolic.expr import Dim, Var, upper, variables_of
from tritonexec.ir.symbolic.indices import product
from tritonexec.ir.types import TensorType
from tritonexec.plan import Buffer


@dataclass(frozen=True)
class Task:
    buffers: tuple[Buffer, ...]
    device: str
    origins: tuple[Origin, ...]

    @property
    def reads(self) -> tuple[Buffer, ...]:
        raise NotImplementedError

    @property
    def writes(self) -> tuple[Buffer, ...]:
        raise NotImplementedError


@dataclass(frozen=True)
class KernelTask(Task):
    """`buffers` has one entry for each of the kernel's slots."""

    kernel: Kernel

    @property
    def reads(self) -> tuple[Buffer, ...]:
        slots = [load.slot for load in self.kernel.loads]
        slots += [store.slot for store in self.kernel.stores if store.lookups]  # A scatter keeps the rest.
        return tuple(dict.fromkeys(self.buffers[slot] for slot in slots))

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(self.buffers[slot] for slot in sorted(self.kernel.written_slots)))

    @property
    def bytes_moved(self) -> Dim:
        """The traffic that no cache can save: each element that is touched, once."""
        touched: dict[int, Dim] = {}
        accesses: list[Load | Store] = [*self.kernel.loads, *self.kernel.stores]
        for access in accesses:
            lookups = access.operands if isinstance(access, Load) else access.lookups
            # An address that is data varies with the loops that the data does.
            behind = self.kernel.expressions_behind(lookups)
            loops = [var for var in variables_of(Var, access.offset, *behind) if var in self.kernel.loops]
            touched[access.slot] = touched.get(access.slot, 0) + product([var.extent for var in loops])
        types = {slot: self.buffers[slot].type for slot in touched}
        return sum(
            min(touched[slot], each.numel, key=upper) * each.dtype.itemsize for slot, each in types.items()
        )

    @property
    def in_place(self) -> frozenset[tuple[Buffer, Buffer]]:
        """Pairs (read, written) that may be the same memory."""
        safe, buffers = set(self.kernel.in_place_slots()), self.buffers
        return frozenset(
            (buffers[read], buffers[written])
            for read, written in safe
            if buffers[read].type.dtype.itemsize == buffers[written].type.dtype.itemsize
            and all((slot, written) in safe for slot, each in enumerate(buffers) if each == buffers[read])
        )


@dataclass(frozen=True)
class OpaqueTask(Task):
    """`buffers` has the operands, then the results. `types` says how the op sees each."""

    op: Opaque
    types: tuple[TensorType, ...]
    operand_count: int

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.buffers[: self.operand_count]

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.buffers[self.operand_count :]


@dataclass(frozen=True)
class Move(Task):
    """Copies one buffer to another, in row-major order. Most moves vanish in `coalesce`."""

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.buffers[:1]

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return self.buffers[1:]
