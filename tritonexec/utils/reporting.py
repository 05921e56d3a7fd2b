"""Warnings that point at the user's line, and errors for failures that nobody foresaw."""

from __future__ import annotations

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence

import torch

from tritonexec.errors import Error

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def first_few(items: Sequence[str], shown: int = 3) -> str:
    hidden = len(items) - shown
    return ", ".join(items[:shown]) + (f" and {hidden} more" if hidden > 0 else "")


def listed(names: Iterable[str]) -> str:
    return first_few([*map(repr, dict.fromkeys(names))], shown=5)


def warn(message: str) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith((PACKAGE_FOLDER, contextlib.__file__)):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextlib.contextmanager
def only_our_errors(task: str) -> Iterator[None]:
    """Makes a `tx.Error` of any other exception, apart from lack of memory. Also a decorator."""
    try:
        yield
    except (Error, MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:
        if isinstance(error, OSError):
            advice = "Check that file or folder, and the space on its disk"
        elif "can't allocate memory" in str(error):
            advice = "Use smaller sizes, or `tx.build`, which allocates nothing for a run"
        else:
            advice = "This is a fault in tritonexec: please report it, with the traceback above"
        raise Error(f"{task} failed with {type(error).__name__}: {error}\n{advice}") from error
