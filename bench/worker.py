"""Runs one study in its own process: `python -m bench.worker module.function '{"argument": ...}'`.

A study is a generator. It compiles, yields `TURN` to wait until it has the machine to itself, and then
yields records. They go to standard output as lines of JSON, and a line on standard input grants the turn.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import json
import math
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo  # Both compilers import it on first use, and imports are not compile time.

from bench.device import is_rehearsal

Record = dict[str, Any]
Study = Iterator[Record]

TURN: Record = {"waiting": True}
_SET_PARENT_DEATH_SIGNAL = 1


@contextmanager
def noting_failure(record: Record) -> Iterator[None]:
    """One runner's exception is its result, and no reason to lose the others'."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, torch.OutOfMemoryError):
            record["skipped"] = "it does not fit in this GPU's memory"
        else:
            record["failure"] = f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _without_nans(record: Record) -> Record:
    """A rehearsal's clock gives NaN, and so does every figure that comes from it."""
    return {
        key: value for key, value in record.items() if not (isinstance(value, float) and math.isnan(value))
    }


def main(study: str, arguments: str) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # Or it might stay paused for ever.
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints goes to the log.
    outcome: Record = {}
    with noting_failure(outcome):
        torch.set_grad_enabled(False)
        if is_rehearsal():  # Inductor launches its kernels through a driver that is not simulated.
            torch.compiler.set_stance("force_eager")
        module, _, function = study.rpartition(".")
        for record in getattr(importlib.import_module(f"bench.{module}"), function)(**json.loads(arguments)):
            if record == TURN:  # Or each collection would walk all that the compilers left behind.
                gc.collect()
                gc.freeze()
            print(json.dumps(_without_nans(record)), file=channel)
            if record == TURN and not sys.stdin.readline():
                break
    print(json.dumps({"finished": True, **outcome}), file=channel)


if __name__ == "__main__":
    main(*sys.argv[1:])
