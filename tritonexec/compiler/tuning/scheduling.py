"""Chooses how each kernel runs: the tuner's winner if there is one, or else the first candidate that fits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tritonexec.backends.triton.compilation import try_compile_all
from tritonexec.compiler.codegen import Generated, Pointer, Tiles, candidates, generate
from tritonexec.compiler.kernel import Kernel, Template
from tritonexec.options import Target
from tritonexec.plan import Binary

MAX_SPILLED_TRIES = 4


@dataclass(frozen=True)
class Problem:
    """A kernel to be scheduled. It holds no names, so equal layers pose one problem."""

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

    A choice must compile, which includes that shared memory suffices. Its accumulators should stay in
    registers; if no choice's do, the one that spills least wins.
    """
    remaining = {problem: list(each) for problem, each in choices.items()}
    compiled: dict[Problem, list[tuple[int, Schedule]]] = {problem: [] for problem in choices}
    while remaining:
        attempts = {problem: problem.generate(each[0]) for problem, each in remaining.items()}
        results = try_compile_all([each.code for each in attempts.values()], target)
        for problem, generated in attempts.items():
            tiles, result, found = remaining[problem].pop(0), results[generated.code], compiled[problem]
            if isinstance(result, Binary):
                accumulates = problem.kernel.template in (Template.MATMUL, Template.ATTENTION)
                found.append((result.spilled_bytes * accumulates, Schedule(tiles, generated, result)))
            elif not (found or remaining[problem]):
                raise result
            if not remaining[problem] or len(found) == MAX_SPILLED_TRIES or (found and not found[-1][0]):
                del remaining[problem]
    return {problem: min(found, key=lambda each: each[0])[1] for problem, found in compiled.items()}
