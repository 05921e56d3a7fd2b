"""Makes an error say where it arose: at which node, or in which part of a file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tritonexec.errors import Error

_NODE_PREFIX = re.compile(r"""node (['"]).*?\1( \(.*?\))?: """, re.DOTALL)

# What Python and torch raise on data of a kind that the code never expected.
_UNEXPECTED = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def node_label(name: str, op: str | None = None) -> str:
    """How every message refers to a node."""
    return f"node {name!r}" if op is None else f"node {name!r} ({op})"


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Puts `place` before the message of an error raised inside, unless that already names its node."""
    try:
        yield
    except Error as error:
        if not _NODE_PREFIX.match(str(error)):
            error.args = (f"{place}: {error}",)
        raise


@contextmanager
def diagnosed(check: Callable[[], None]) -> Iterator[None]:
    """For code that acts on part of a file. If it trips, `check` raises where that part is to blame.

    Otherwise the exception goes on as it is, since the fault is ours.
    """
    try:
        yield
    except _UNEXPECTED:
        check()
        raise


def reason(error: Error) -> str:
    """The message without its node, for a report that groups nodes by what is wrong with them."""
    prefix = _NODE_PREFIX.match(str(error))
    return str(error)[prefix.end() if prefix else 0 :]
