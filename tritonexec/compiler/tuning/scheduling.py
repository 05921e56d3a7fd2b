"""Chooses how each kernel runs: the tuner's winner if there is one, or else the first candidate that fits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tritonexec.backends.targets import blocks_per_sm
from tritonexec.backends.triton.compilation import try_compile_all
from tritonexec.compiler.codegen import Generated, Pointer, Tiles, candidates, generate
from tritonexec.compiler.codegen.settings import has_few_loads
from tritonexec.compiler.kernel import Kernel, Template
from tritonexec.ir.symbolic.expr import upper
from tritonexec.options import Target
from tritonexec.plan import Binary

MAX_TRIES = 4


@dataclass(frozen=True)
class Problem:
    """A kernel to be scheduled. It holds no names, so equal layers are scheduled once."""

    kernel: Kernel
    pointers: tuple[Pointer, ...]
    target: Target | None  # Whose tiles to use; None for the interpreter's.
    dependent: bool
    _generated: dict[Tiles, Generated] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def candidates(self) -> list[Tiles]:
        return candidates(self.kernel, self.pointers, self.target)

    def generate(self, tiles: Tiles) -> Generated:
        if tiles not in self._generated:
            self._generated[tiles] = generate(self.kernel, self.pointers, tiles, self.dependent)
        return self._generated[tiles]


@dataclass(frozen=True)
class Schedule:
    tiles: Tiles
    generated: Generated
    binary: Binary | None = None


def interpreted(problem: Problem) -> Schedule:
    return Schedule(problem.candidates[0], problem.generate(problem.candidates[0]))


def first_that_fits(choices: Mapping[Problem, Iterable[Tiles]], target: Target) -> dict[Problem, Schedule]:
    """Compiles every problem's first choice at once, then the next for those that did not fit.

    A choice fits if it compiles within the GPU's shared memory. If the first few all have a
    `_penalty`, the lowest wins.
    """
    remaining = {problem: list(each) for problem, each in choices.items()}
    compiled: dict[Problem, list[tuple[int, Schedule]]] = {problem: [] for problem in choices}
    while remaining:
        attempts = {problem: problem.generate(each[0]) for problem, each in remaining.items()}
        results = try_compile_all([each.code for each in attempts.values()], target)
        for problem, generated in attempts.items():
            tiles, result, found = remaining[problem].pop(0), results[generated.code], compiled[problem]
            if isinstance(result, Binary):
                schedule = Schedule(tiles, generated, result)
                found.append((_penalty(problem.kernel, schedule, target), schedule))
            elif not (found or remaining[problem]):
                raise result
            if not remaining[problem] or len(found) == MAX_TRIES or (found and not found[-1][0]):
                del remaining[problem]
    return {problem: min(found, key=lambda each: each[0])[1] for problem, found in compiled.items()}


def _penalty(kernel: Kernel, schedule: Schedule, target: Target) -> int:
    """The bytes spilled; else 1 for a matmul whose epilogues no second program on the SM can overlap."""
    binary, template = schedule.binary, kernel.template
    assert binary is not None
    # A frame that the PTX declares is a library function's, which no other tiles would remove.
    has_library_frame = "__local_depot" in binary.ptx
    if template is Template.REDUCTION and has_few_loads(kernel):
        return 0
    if has_library_frame and template not in (Template.MATMUL, Template.ATTENTION):
        return 0
    fills_an_sm = blocks_per_sm(target, binary.registers, binary.num_warps, binary.shared_bytes) < 2
    needs_several_waves = upper(schedule.generated.programs) > target.sm_count
    return binary.spilled_bytes or int(template is Template.MATMUL and fills_an_sm and needs_several_waves)
