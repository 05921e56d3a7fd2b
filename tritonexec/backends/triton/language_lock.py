"""The lock on `triton.language`, which the interpreter patches and the compiler needs unpatched."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

LANGUAGE_LOCK = threading.RLock()

Attribute = tuple[Any, str, Any]  # An owner, a name and a value.

_ABSENT = object()
_displaced: list[Attribute] = []


@contextmanager
def patched(patches: Sequence[Attribute]) -> Iterator[None]:
    """Needs the lock. Ctrl-C can land anywhere in here, so `finish_restoring` can resume the undoing."""
    global _displaced
    finish_restoring()
    _displaced = own = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in patches]
    try:
        for owner, name, replacement in patches:
            setattr(owner, name, replacement)
        yield
    finally:
        try:
            _restore(own)
        finally:
            _restore(own)  # Whatever an interrupt left.


def finish_restoring() -> None:
    """Needs the lock. Undoes the patches of a launch that was interrupted before it could."""
    _restore(_displaced)


def _restore(originals: list[Attribute]) -> None:
    while originals:
        owner, name, original = originals[-1]
        if original is not _ABSENT:
            setattr(owner, name, original)
        elif name in vars(owner):
            delattr(owner, name)
        originals.pop()
