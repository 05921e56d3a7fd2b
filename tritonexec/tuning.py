"""Schedules kernels for a GPU."""

from __future__ import annotations

from collections.abc import Sequence

from tritonexec.options import Options
from tritonexec.scheduling import Problem, Schedule, first_that_fits


def schedule(problems: Sequence[Problem], device: str, options: Options) -> dict[Problem, Schedule]:
    return first_that_fits({problem: problem.candidates for problem in problems}, options.targets[device])
