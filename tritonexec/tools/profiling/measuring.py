"""Takes the measurements of a profile."""

from __future__ import annotations

import statistics
import time
from typing import TYPE_CHECKING

from tritonexec.runtime.base_executor import BaseExecutor
from tritonexec.runtime.dry_run import dry_run_of
from tritonexec.tools.profiling.report import Report
from tritonexec.tools.profiling.rows import rows_of

if TYPE_CHECKING:
    from tritonexec.program.program import Program

MAX_ROUNDS = 9
TIME_LIMIT = 0.25  # Seconds, after which no further round begins.


def profile(executor: BaseExecutor, program: Program) -> Report:
    """Each figure is the median over a few rounds, after one run to warm up."""
    runs: list[float] = []
    rounds: list[list[float]] = []
    with dry_run_of(executor) as dry_run:
        dry_run.run()
        deadline = time.perf_counter() + TIME_LIMIT
        while not rounds or (len(rounds) < MAX_ROUNDS and time.perf_counter() < deadline):
            dry_run.rewind()
            runs.append(dry_run.time_runs(1))
            dry_run.rewind()
            rounds.append([seconds for _, seconds in dry_run.time_steps()])
    plan, sizes = dry_run.plan, dict(dry_run.sizes)
    rows = rows_of(program.prepared.source, plan.steps, [*map(statistics.median, zip(*rounds))], sizes)
    targets = program.options.targets
    hardware = {
        device: targets[device].model or f"sm_{targets[device].capability}"
        if device in targets
        else ("torch" if any(step.device in targets for step in plan.steps) else "Triton's interpreter")
        for device in dict.fromkeys(step.device for step in plan.steps)
    }
    return Report(tuple(rows), plan, sizes, hardware, statistics.median(runs) * 1e6, len(rounds))
