"""Runs studies in parallel processes: all of a wave compile at once, and then are timed one at a time."""

from __future__ import annotations

import asyncio
import contextlib
import json
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bench.worker import TURN, Record

_CACHES = ("TRITONEXEC_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


@dataclass(frozen=True)
class Job:
    study: str  # A generator in this package, as "module.function".
    arguments: dict[str, Any]
    turn_seconds: float = 2  # Kept back from compiling, so that the jobs that finished can still be timed.
    compiles_in_turn: bool = False  # So it may use every core for that.

    @property
    def subject(self) -> Record:
        return {key: value for key, value in self.arguments.items() if key not in ("device", "small")}

    @property
    def label(self) -> str:
        parts = [each[0] if isinstance(each, list) else each for each in self.subject.values()]
        return "-".join(map(str, [self.study.rpartition(".")[2], *parts]))


class _Worker:
    def __init__(self, job: Job, log: Path, records: list[Record]) -> None:
        self._job, self._log, self._records = job, log, records
        self._process: asyncio.subprocess.Process | None = None

    async def start(self, scratch: Path, is_alone: bool) -> None:
        # Empty caches make every compile cold. Inductor would start a process per core for each worker.
        environment = os.environ | {name: tempfile.mkdtemp(dir=scratch) for name in _CACHES}
        environment |= {} if is_alone else {"TORCHINDUCTOR_COMPILE_THREADS": "4", "OMP_NUM_THREADS": "2"}
        environment.pop("TRITONEXEC_CHECK_MEMORY", None)
        with self._log.open("w") as log:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "bench.worker", self._job.study, json.dumps(self._job.arguments)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                cwd=Path(__file__).parents[1],
                env=environment,
                start_new_session=True,
            )

    async def advance(self, deadline: float, grant_turn: bool = False) -> None:
        """Collects records until the study asks for its turn, ends, or runs out of time."""
        if self._process is None or self._process.stdin is None or self._process.stdout is None:
            return
        if grant_turn:
            self._process.stdin.write(b"\n")
        try:
            async with asyncio.timeout(None if deadline == math.inf else deadline - time.monotonic()):
                async for line in self._process.stdout:
                    message = json.loads(line)
                    if message == TURN:
                        return
                    if message.pop("finished", False):
                        break
                    self._note(message)
                else:
                    message = {"failure": f"the process died; see {self._log}"}
        except TimeoutError:
            message = {"skipped": "out of time"}
        if message:
            self._note(self._job.subject | message)
        await self.stop()

    async def stop(self) -> None:
        """Ends the worker and the compilers that it started, which are its process group."""
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()

    def _note(self, record: Record) -> None:
        self._records.append({"study": self._job.study.rpartition(".")[2], **record})


async def _run_wave(
    wave: Sequence[Job], logs: Path, deadline: float, records: list[Record], bar: tqdm
) -> None:
    workers = [_Worker(job, logs / f"{job.label}.log", records) for job in wave]
    with tempfile.TemporaryDirectory(prefix="bench-", ignore_cleanup_errors=True) as scratch:
        try:
            bar.set_description("compiling")
            for job, worker in zip(wave, workers):
                await worker.start(Path(scratch), is_alone=len(wave) == 1 or job.compiles_in_turn)
            compiled_by = deadline - sum(job.turn_seconds for job in wave)
            await asyncio.gather(*(worker.advance(compiled_by) for worker in workers))
            for job, worker in zip(wave, workers):
                bar.set_description(job.label)
                await worker.advance(deadline, grant_turn=True)
                bar.update()
        finally:
            for worker in workers:
                await worker.stop()


def run_jobs(
    stages: Sequence[Sequence[Job]], width: int, logs: Path, seconds: float, records: list[Record]
) -> None:
    """Runs each stage in waves of at most `width` jobs. `records` fills as they go, so Ctrl-C loses none."""
    deadline = time.monotonic() + seconds
    logs.mkdir(parents=True, exist_ok=True)
    with tqdm(total=sum(map(len, stages)), disable=None, leave=False) as bar:
        for stage in stages:
            for start in range(0, len(stage), width):
                asyncio.run(_run_wave(stage[start : start + width], logs, deadline, records, bar))
