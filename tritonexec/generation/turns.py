"""One request at a time, with an error where waiting would never end."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from tritonexec.errors import Error

PATIENCE = 10.0  # The seconds for which one call of a streamer may keep another thread's request waiting.


class Turns:
    """A lock for requests. A request holds it while it calls its streamer, which may ask for it again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._streamer_call: object = None  # A new object for each call, while that call lasts.

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        while self._holder != threading.get_ident():
            call = self._streamer_call
            if self._lock.acquire(timeout=PATIENCE):
                try:
                    self._holder = threading.get_ident()
                    yield
                finally:
                    self._holder = None
                    self._lock.release()
                return
            if call is not None and call is self._streamer_call:  # It may be waiting for this thread.
                break
        raise Error(
            "this generator is in the middle of a request, whose streamer has not returned. A streamer "
            "cannot use the generator that calls it: wait for `generate` to return, or make a second one"
        )

    def stream(self, streamer: Any, tokens: Any) -> None:
        self._streamer_call = object()
        try:
            streamer.put(tokens)
        finally:
            self._streamer_call = None
