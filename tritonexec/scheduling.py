"""Chooses how each kernel runs: the tuner's winner if there is one, or else the first candidate that fits."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from tritonexec.backends.compilation import CompilationError, OutOfSharedMemory, try_compile_all
from tritonexec.codegen import Generated, Pointer, Tiles, candidates, generate
from tritonexec.fusion.kernel import Kernel
from tritonexec.options import Target
from tritonexec.plan import Binary


@dataclass(frozen=True)
class Problem:
    """A kernel to be scheduled. It holds no names, so equal layers pose one problem."""

    kernel: Kernel
    pointers: tuple[Pointer, ...]
    target: Target | None  # Whose tiles to use; None for the interpreter's.
    dependent: bool

    @cached_property
    def candidates(self) -> list[Tiles]:
        return candidates(self.kernel, self.pointers, self.target)

    def generate(self, tiles: Tiles) -> Generated:
        return generate(self.kernel, self.pointers, tiles, self.dependent)


@dataclass(frozen=True)
class Schedule:
    tiles: Tiles
    generated: Generated
    binary: Binary | None = None


def interpreted(problem: Problem) -> Schedule:
    return Schedule(problem.candidates[0], problem.generate(problem.candidates[0]))


def first_that_fits(choices: Mapping[Problem, Iterable[Tiles]], target: Target) -> dict[Problem, Schedule]:
    """Compiles every problem's first choice at once, and goes on to the next where shared memory runs out."""
    remaining = {problem: list(each) for problem, each in choices.items()}
    schedules = {}
    while remaining:
        attempts = {problem: problem.generate(each[0]) for problem, each in remaining.items()}
        results = try_compile_all([each.code for each in attempts.values()], target)
        for problem, generated in attempts.items():
            tiles, result = remaining[problem].pop(0), results[generated.code]
            if not isinstance(result, CompilationError):
                schedules[problem] = Schedule(tiles, generated, result)
                del remaining[problem]
            elif not (remaining[problem] and isinstance(result, OutOfSharedMemory)):
                raise result
    return schedules
