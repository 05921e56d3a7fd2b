"""Measures tritonexec beside eager PyTorch and torch.compile, and checks every answer.

With a GPU and no arguments it takes all measurements, within ten minutes on 16 cores. With no GPU it
reports launches, arenas and compile times for sm_90, and the host's share of a call.
`python -m bench kernels` prints the counted costs of each kernel.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import generation, growth, kernels
from bench.chart import draw
from bench.jobs import Job, run_jobs
from bench.report import Report, format_report, is_peer, make_report, read_report, went_wrong
from bench.runners import RUNNERS
from bench.worker import Record
from bench.workloads import WORKLOADS

STUDIES = ("dynamic", "generate", "scaling", "soak", "sanitizer")
DEFAULT_MINUTES = 9.5
TUNING_SECONDS = 8  # A guess at what our tuner adds to a workload's turn.


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add, names = parser.add_argument, [*WORKLOADS, *STUDIES]
    add("names", nargs="*", help=f"what to measure (default: all): {', '.join(names)}")
    add("--runners", nargs="+", choices=RUNNERS, default=list(RUNNERS), help="the runners to compare")
    add("--small", action="store_true", help="use the small configurations")
    add("--interpret", action="store_true", help="try the GPU's studies in the interpreter; implies --small")
    add(
        "--jobs",
        type=int,
        help="processes that compile at once; 1 gives undisturbed compile times",
    )
    add(
        "--minutes",
        type=float,
        help=f"drop what is unfinished by then (on a GPU without --jobs: {DEFAULT_MINUTES})",
    )
    add("--output", type=Path, default=Path("bench-results"), help="the folder for JSON, chart and logs")
    add("--show", type=Path, metavar="JSON", help="print and draw an earlier report, and measure nothing")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"there is no {', '.join(unknown)}; choose from {', '.join(names)}")
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1")
    options.names = list(dict.fromkeys(options.names)) or names
    options.small |= options.interpret
    has_gpu = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
    options.device = "cpu" if options.interpret else "cuda" if has_gpu else None
    is_preset = options.device == "cuda" and options.jobs is None
    options.minutes = options.minutes or (DEFAULT_MINUTES if is_preset else math.inf)
    options.jobs = options.jobs or (2 * len(os.sched_getaffinity(0)) if is_preset else 1)
    return options


def plan_jobs(
    names: Sequence[str], runners: Sequence[str], device: str | None, small: bool
) -> list[list[Job]]:
    """The stages of a run. Inductor's tuner takes minutes, so it comes last."""
    first: list[Job] = []
    second: list[Job] = []
    where = {"device": device or "cpu", "small": small}
    together = [name for name in RUNNERS if name in runners and name != "compile-tuned"]
    for name in (name for name in names if name in WORKLOADS):
        if device is None:
            first.append(Job("host.offline", {"workload": name, "small": small}))
            continue
        if together:
            seconds = len(together) + TUNING_SECONDS * ("tritonexec-tuned" in together)
            first.append(Job("comparison.compare", {"workload": name, "runners": together, **where}, seconds))
        if "compile-tuned" in runners:
            arguments = {"workload": name, "runners": ["compile-tuned"], **where}
            second.append(Job("comparison.compare", arguments, compiles_in_turn=True))
    if "dynamic" in names:
        first.append(Job("dynamic.sweep", where))
        if device:
            streamed = [
                name for name in ("eager", "compile", "reduce-overhead", "tritonexec") if name in runners
            ]
            first.append(Job("dynamic.against_static", where))
            first += [Job("dynamic.stream", {"runner": name, **where}) for name in streamed]
    if "generate" in names and device:
        first += [
            Job(
                "generation.generate", {"runner": name, "batch": batch, **where}, 12 if name == "eager" else 3
            )
            for batch in generation.BARE_STEPS
            for name in generation.RUNNERS
            if name in runners
        ]
    if "soak" in names and device:
        first.append(Job("robustness.soak", {"workload": "bert_1x128", **where}))
    if "scaling" in names:
        second += [Job("host.scaling", {"nodes": nodes}) for nodes in ((10, 100) if small else (1000, 10000))]
        second += [
            Job("growth.scaling", {"workload": make.__name__, "length": length})
            for make, size in growth.SIZES.items()
            for length in ((2,) if small else (size, 10 * size))
        ]
    if "sanitizer" in names and device == "cuda":
        second += [
            Job("robustness.sanitize", {"tool": tool, "device": device}) for tool in ("memcheck", "racecheck")
        ]
    return [first, second]


def measure(options: argparse.Namespace) -> Report:
    stages = plan_jobs(options.names, options.runners, options.device, options.small)
    if not any(stages):
        sys.exit(f"measuring {', '.join(options.names)} needs a GPU")
    records: list[Record] = []
    start = time.monotonic()
    with contextlib.suppress(KeyboardInterrupt):
        run_jobs(stages, options.jobs, options.output / "logs", 60 * options.minutes, records)
    report = make_report(records, options.device, options.small, time.monotonic() - start)
    (options.output / "report.json").write_text(json.dumps(report, indent=1) + "\n")
    return report


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 1 if tritonexec failed or gave a wrong answer anywhere. A missed target is only noted."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if [*arguments[:1]] == ["kernels"]:
        return kernels.main(arguments[1:])
    options = parse(arguments)
    if options.show is None:
        report = measure(options)
    else:
        try:
            report = read_report(options.show)
        except (OSError, ValueError) as error:
            sys.exit(f"cannot read {options.show}: {error}")
    print(format_report(report))
    if chart := draw(report):
        options.output.mkdir(parents=True, exist_ok=True)
        (options.output / "speedup.svg").write_text(chart, encoding="utf-8")
    return int(any(went_wrong(each) and not is_peer(each) for each in report["records"]))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # As for Ctrl-C: end the workers, and report.
    sys.exit(main())
