"""The lock on `triton.language`, which the interpreter patches and the compiler needs unpatched."""

import threading

LANGUAGE_LOCK = threading.RLock()
