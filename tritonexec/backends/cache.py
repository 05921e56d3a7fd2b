"""The disk cache. It only saves time, so a damaged or unreadable entry counts as a miss.

An entry is one file, written atomically, so readers need no lock. It holds `MAGIC`, a SHA-256 of its key and
payload, and the payload. Its time of modification is that of its last use.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tritonexec.errors import Error
from tritonexec.utils.atomic import remove_abandoned_drafts, write_atomically

MAGIC = b"TXCACHE1"  # The last character is the version of the format.

_DEFAULT_SIZE = "2G"
_KEPT_SHARE = 0.8  # Of the limit. Evicting more than is needed makes a scan of the entries rare.
_TOTAL_FILE = "tritonexec.total"  # The bytes in all entries, so that a write need not add them up.


def cache_folder() -> Path:
    if chosen := os.environ.get("TRITONEXEC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tritonexec")


def size_limit() -> int:
    text = os.environ.get("TRITONEXEC_CACHE_SIZE") or _DEFAULT_SIZE
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.strip().upper())):
        raise Error(f"TRITONEXEC_CACHE_SIZE must be a size such as 500M or 2G, got {text!r}")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))


def get(section: str, key: str) -> bytes | None:
    """What `put` stored under `key`, which must spell out all that the payload depends on."""
    path = _path(section, key)
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    _mark_used(path)
    payload = entry[len(MAGIC) + hashlib.sha256().digest_size :]
    return payload if entry == _entry(key, payload) else None


def put(section: str, key: str, payload: bytes) -> None:
    path, entry, limit = _path(section, key), _entry(key, payload), size_limit()
    if len(entry) > limit * _KEPT_SHARE:
        return
    with suppress(Error, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path, is_disposable=True) as file:
            file.write(entry)
        _mark_used(path)
        _add_to_total(len(entry), limit)


def _mark_used(path: Path) -> None:
    now = time.time_ns()  # The file system's own clock is too coarse to order one compile's entries.
    with suppress(OSError):
        os.utime(path, ns=(now, now))


def _add_to_total(size: int, limit: int) -> None:
    """The total counts a replaced or deleted entry too, until the next eviction counts afresh."""
    with open(
        os.open(cache_folder() / _TOTAL_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b"
    ) as file:
        with suppress(OSError):  # Without locks, a process may only miss what another adds.
            fcntl.flock(file, fcntl.LOCK_EX)
        recorded = file.read(20)
        total = int(recorded) + size if recorded.isdigit() else None
        file.seek(0)
        file.write(b"%020d" % (_evict(limit) if total is None or total > limit else total))


def _evict(limit: int) -> int:
    """Removes the least recently used entries if all are above the limit. Returns the bytes that are left."""
    entries = sorted(_entries())
    total = sum(size for _, size, _ in entries)
    goal = limit * _KEPT_SHARE if total > limit else limit
    for _, size, path in entries:
        if total <= goal:
            break
        with suppress(OSError):
            path.unlink(missing_ok=True)
            total -= size
    for section in {path.parent for _, _, path in entries}:
        remove_abandoned_drafts(section)
    return total


def _entries() -> Iterator[tuple[int, int, Path]]:
    """The last use, size and path of each entry. Any other file in the folder is left alone."""
    for path in cache_folder().glob("*/" + "[0-9a-f]" * 64):
        with suppress(OSError):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode):
                with path.open("rb") as file:
                    if file.read(len(MAGIC)) == MAGIC:
                        yield status.st_mtime_ns, status.st_size, path


def _path(section: str, key: str) -> Path:
    return cache_folder() / section / hashlib.sha256(key.encode()).hexdigest()


def _entry(key: str, payload: bytes) -> bytes:
    return MAGIC + hashlib.sha256(key.encode() + b"\0" + payload).digest() + payload
