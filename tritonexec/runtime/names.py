"""Finds inputs and outputs by name or by index."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Sequence
from numbers import Integral
from typing import TypeAlias

from tritonexec.errors import BindingError

Key: TypeAlias = str | int
MAX_LISTED = 40


class Names:
    """A key is an index, a name that is unique, or `name:index`."""

    def __init__(self, kind: str, names: Sequence[str]) -> None:
        counts = Counter(names)
        self.kind = kind
        self.unique = [name if counts[name] == 1 else f"{name}:{at}" for at, name in enumerate(names)]
        self.labels = [f"{kind} {name!r}" for name in self.unique]
        self._names = names
        self._positions = {f"{name}:{at}": at for at, name in enumerate(names)}
        self._positions |= {name: at for at, name in enumerate(names) if counts[name] == 1}

    def __len__(self) -> int:
        return len(self.unique)

    def find(self, key: object) -> int | None:
        if isinstance(key, str):
            return self._positions.get(key)
        is_index = isinstance(key, Integral) and not isinstance(key, bool) and 0 <= int(key) < len(self)
        return int(key) if is_index else None  # type: ignore[call-overload]

    def position(self, key: object) -> int:
        if (position := self.find(key)) is not None:
            return position
        if not isinstance(key, str | Integral):
            raise BindingError(f"expected an {self.kind}'s name or index, got {type(key).__name__}")
        if choices := [unique for unique, name in zip(self.unique, self._names) if name == key]:
            raise BindingError(f"the {self.kind} name {key!r} is ambiguous: expected one of {choices}")
        near = difflib.get_close_matches(key, self.unique, n=1) if isinstance(key, str) else []
        hint = f" (did you mean {near[0]!r}?)" if near else ""
        raise BindingError(f"there is no {self.kind} {key!r}{hint}; the {self.kind}s are {self}")

    def __str__(self) -> str:
        hidden = len(self) - MAX_LISTED
        return f"{self.unique[:MAX_LISTED]}" + (f" and {hidden} more" if hidden > 0 else "")
