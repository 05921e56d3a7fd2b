"""Writes what each stage made into the folder that `dump=` names."""

from __future__ import annotations

import re
from pathlib import Path

from tritonexec.errors import Error
from tritonexec.options import Options


def dump(result: object, name: str, options: Options) -> None:
    if options.dump is None:
        return
    text = f"{result}\n"
    try:
        Path(options.dump).mkdir(parents=True, exist_ok=True)
        path = Path(options.dump, re.sub(r"\W+", "_", name) + ".txt")
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except (OSError, ValueError) as error:
        raise Error(
            f"cannot dump the graph into {options.dump!r}: {getattr(error, 'strerror', error)}"
        ) from None
