"""The disk cache. It only saves time, so a damaged or unreadable entry counts as a miss.

An entry is one file, written under another name and then renamed, so processes need no lock. It holds
`MAGIC`, a SHA-256 of its key and payload, and the payload.
"""

from __future__ import annotations

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

MAGIC = b"TXCACHE1"  # The last character is the version of the format.


def cache_folder() -> Path:
    if chosen := os.environ.get("TRITONEXEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tritonexec")


def get(section: str, key: str) -> bytes | None:
    """What `put` stored under `key`, which must spell out all that the payload depends on."""
    try:
        entry = _path(section, key).read_bytes()
    except OSError:
        return None
    payload = entry[len(MAGIC) + hashlib.sha256().digest_size :]
    return payload if entry == _entry(key, payload) else None


def put(section: str, key: str, payload: bytes) -> None:
    path = _path(section, key)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_entry(key, payload))
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _path(section: str, key: str) -> Path:
    return cache_folder() / section / hashlib.sha256(key.encode()).hexdigest()


def _entry(key: str, payload: bytes) -> bytes:
    return MAGIC + hashlib.sha256(key.encode() + b"\0" + payload).digest() + payload
