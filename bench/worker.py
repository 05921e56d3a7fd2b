"""Runs one study in its own process: `python -m bench.worker module.function '{"argument": ...}'`.

A study is a generator. It compiles, yields `TURN` to wait until it has the machine to itself, and then
yields records. They go to standard output as lines of JSON, and a line on standard input grants the turn.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

Record = dict[str, Any]
Study = Iterator[Record]

TURN: Record = {"waiting": True}


@contextmanager
def noting_failure(record: Record) -> Iterator[None]:
    """One runner's exception is its result, and no reason to lose the others'."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        record["failure"] = f"{type(error).__name__}: {error}".splitlines()[0][:200]


def main(study: str, arguments: str) -> None:
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints goes to the log.
    outcome: Record = {}
    with noting_failure(outcome):
        import torch
        import torch._dynamo  # Both compilers import it on first use, and imports are not compile time.

        torch.set_grad_enabled(False)
        module, _, function = study.rpartition(".")
        for record in getattr(importlib.import_module(f"bench.{module}"), function)(**json.loads(arguments)):
            if record == TURN:  # Or each collection would walk all that the compilers left behind.
                gc.collect()
                gc.freeze()
            print(json.dumps(record), file=channel)
            if record == TURN and not sys.stdin.readline():
                break
    print(json.dumps({"finished": True, **outcome}), file=channel)


if __name__ == "__main__":
    main(*sys.argv[1:])
