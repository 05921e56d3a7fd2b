"""Whether a source may test that two of its tensors are one object, which no tracer can see."""

from __future__ import annotations

import dis
import inspect
import itertools
from types import CodeType
from typing import Any

from tritonexec.frontends.torch.owners import Owners
from tritonexec.frontends.torch.snapshot import INSTALLED_FOLDERS, Snapshot

# These load a constant, a sentinel or a class, where a test of two tensors needs variables.
_FIXED_OPERANDS = ("LOAD_CONST", "LOAD_GLOBAL")


def may_test_identity(source: Any) -> bool:
    """Only the caller's own code counts. Libraries use `is` for shortcuts, as `MultiheadAttention` does."""
    functions = Snapshot(Owners.of(source).modules.items(), [("", source)]).functions
    codes = (each.__code__ for each in functions)
    return any(_tests_identity(code) for code in codes if not code.co_filename.startswith(INSTALLED_FOLDERS))


def _tests_identity(code: CodeType) -> bool:
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        calls_id = (step.opname, step.argval) == ("LOAD_GLOBAL", "id")
        if calls_id or (step.opname == "IS_OP" and before.opname not in _FIXED_OPERANDS):
            return True
    return any(_tests_identity(each) for each in code.co_consts if inspect.iscode(each))
