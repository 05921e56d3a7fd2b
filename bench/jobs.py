"""Runs studies in parallel processes. Several compile at once, and all others pause while one is timed."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.worker import TURN, Record

OUT_OF_TIME = "out of time"
_CACHES = ("TRITONEXEC_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


@dataclass(frozen=True)
class Job:
    study: str  # A generator in this package, as "module.function".
    arguments: dict[str, Any]
    gib: float = 0  # The most that it should hold of the GPU's memory.
    compiles_in_turn: bool = False  # So it may use every core for that.

    @property
    def subject(self) -> Record:
        return {key: value for key, value in self.arguments.items() if key not in ("device", "small")}

    @property
    def label(self) -> str:
        parts = ["+".join(each) if isinstance(each, list) else each for each in self.subject.values()]
        return "-".join(map(str, [self.study.rpartition(".")[2], *parts]))

    def labelled(self, record: Record) -> Record:
        return {"study": self.study.rpartition(".")[2], **record, "job": self.label}

    def replaces(self, record: Record) -> bool:
        """Whether it measures again what `record` holds, which may come from another group of runners."""
        has_runner = record.get("runner") in self.arguments.get("runners", ())
        return record["job"] == self.label or (
            has_runner and record.get("workload") == self.subject["workload"]
        )


@dataclass(frozen=True)
class Limits:
    processes: int = 1
    gib: float = math.inf  # Of the GPU's memory. A job that needs more than all of it is tried alone.
    seconds: float = math.inf


# Called as each record comes and each job ends, with the record and with the jobs that have not finished.
Progress = Callable[[Record | None, Sequence[Job]], None]


class _Pool:
    def __init__(self, limits: Limits, logs: Path, scratch: str, note: Progress) -> None:
        self._limits, self._logs, self._scratch, self._note = limits, logs, scratch, note
        self._running: dict[str, tuple[Job, asyncio.subprocess.Process]] = {}
        self._turn, self._ended = asyncio.Lock(), asyncio.Event()
        self.waiting: list[Job] = []  # Those that have not finished.

    async def run(self, jobs: Sequence[Job]) -> None:
        """Starts the jobs in order, each as soon as there is room for it."""
        self.waiting, seconds = [*jobs], self._limits.seconds
        try:
            async with (
                asyncio.timeout(None if seconds == math.inf else seconds),
                asyncio.TaskGroup() as group,
            ):
                for job in jobs:
                    while not self._has_room(job):
                        self._ended.clear()
                        await self._ended.wait()
                    async with self._turn:
                        self._running[job.label] = job, await self._start(job)
                    group.create_task(self._follow(*self._running[job.label]))
        finally:
            for label in [*self._running]:
                await self._stop(label)

    def _has_room(self, job: Job) -> bool:
        gib = job.gib + sum(each.gib for each, _ in self._running.values())
        return not self._running or (len(self._running) < self._limits.processes and gib <= self._limits.gib)

    async def _start(self, job: Job) -> asyncio.subprocess.Process:
        # Empty caches make every compile cold. Inductor would start a process per core for each worker.
        environment = os.environ | {name: tempfile.mkdtemp(dir=self._scratch) for name in _CACHES}
        if self._limits.processes > 1 and not job.compiles_in_turn:
            environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "4", "OMP_NUM_THREADS": "2"}
        environment.pop("TRITONEXEC_CHECK_MEMORY", None)
        with (self._logs / f"{job.label}.log").open("w") as log:
            return await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "bench.worker", job.study, json.dumps(job.arguments)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                cwd=Path(__file__).parents[1],
                env=environment,
                start_new_session=True,
            )

    async def _follow(self, job: Job, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None and process.stdout is not None
        async with contextlib.AsyncExitStack() as turn:
            async for line in process.stdout:
                message = json.loads(line)
                if message == TURN:
                    await turn.enter_async_context(self._turn)
                    turn.enter_context(self._others_paused(process))
                    process.stdin.write(b"\n")
                elif message.pop("finished", False):
                    break
                else:
                    self._note(job.labelled(message), self.waiting)
            else:
                message = {"failure": f"the process died; see {self._logs / job.label}.log"}
            self.waiting.remove(job)
            self._note(job.labelled(job.subject | message) if message else None, self.waiting)
            await self._stop(job.label)

    @contextlib.contextmanager
    def _others_paused(self, timed: asyncio.subprocess.Process) -> Iterator[None]:
        others = [process for _, process in self._running.values() if process is not timed]
        _signal(others, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal(others, signal.SIGCONT)

    async def _stop(self, label: str) -> None:
        _signal([process := self._running[label][1]], signal.SIGKILL)
        await process.wait()
        del self._running[label]
        self._ended.set()


def _signal(workers: Sequence[asyncio.subprocess.Process], number: int) -> None:
    """A worker's process group holds the compilers that it started."""
    for worker in workers:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, number)


def run_jobs(jobs: Sequence[Job], limits: Limits, logs: Path, note: Progress) -> list[Job]:
    """Returns the jobs that the time limit or Ctrl-C cut off."""
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as scratch:
        pool = _Pool(limits, logs, scratch, note)
        with contextlib.suppress(TimeoutError, KeyboardInterrupt):
            asyncio.run(pool.run(jobs))
    return pool.waiting
