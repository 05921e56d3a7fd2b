"""The flags that kernels set when an index is out of range, and the state that such a run leaves spoilt."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tritonexec.backends.cuda import cuda_torch
from tritonexec.errors import Error
from tritonexec.plan import ALIGNMENT
from tritonexec.utils.reporting import listed

FLAG_STRIDE = ALIGNMENT // 4  # Each flag is an aligned int32, like any other buffer.

_ALERT = (1,)  # A flag that is always set. It is on the watchlist while there is something to raise.


class OutOfRangeError(Error, IndexError):
    """A graph met an index outside the axis that it selects from."""


@dataclass(eq=False)
class SharedState:
    """One state, as all the executors that use it see it. A pickle or a deep copy of it is blank."""

    tensor: torch.Tensor | None = None  # The first executor allocates it.
    failure: str = ""  # Why a run that wrote it failed, if one has since the last reset.

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedState, ()


class Watchlist(list[tuple[Sequence[int], "Faults"]]):
    """The flags of all the executors that share state, each with its owner. It is empty for most graphs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Watchlist, ()


class Faults:
    """The flags lie in host memory, pinned for GPUs to write, so reading them never waits for a GPU.

    Kernels go on after a fault, so the state that they write is neither the old one nor a right new one.
    """

    def __init__(self, pinned: bool, states: Mapping[str, SharedState], watchlist: Watchlist) -> None:
        self.watchlist = watchlist
        self.is_rehearsing = False  # Whether the runs are a tool's, which write no real state.
        self._pinned, self._states = pinned, states
        self._written: set[SharedState] = set()
        self._tensors: dict[tuple[str, ...], torch.Tensor] = {}
        self._flags: list[tuple[memoryview, tuple[str, ...]]] = []
        self._unreported: list[str] = []

    def tensor(self, meanings: tuple[str, ...]) -> torch.Tensor:
        """A row for each flag. Plans with the same faults share it."""
        if meanings not in self._tensors:
            shape = (len(meanings), FLAG_STRIDE)
            rows = (
                cuda_torch.pinned(shape, torch.int32)
                if self._pinned
                else cuda_torch.empty(shape, torch.int32, "cpu")
            )
            array = rows.numpy()
            array.fill(0)
            self._flags.append((flags := array[:, 0].data, meanings))
            self.watchlist.append((flags, self))
            self._tensors[meanings] = rows
        return self._tensors[meanings]

    def note_writes(self, names: Iterable[str]) -> None:
        self._written.update(self._states[name] for name in names if name in self._states)

    def check(self) -> None:
        """Raises what `report` does, and else refuses to go on from spoilt state."""
        for flags, _ in self.watchlist:
            if any(flags):
                self.report()
                if spoilt := self._spoilt():
                    cause = self._states[spoilt[0]].failure
                    raise Error(f"an earlier run failed ({cause}). {_advice(spoilt)}")
                return

    def report(self) -> None:
        """Raises, once, for the faults of this executor's runs, and of those that write its state."""
        if not any(any(flags) for flags, _ in self.watchlist):
            return
        found = []
        for owner in self.collect():
            found += owner._unreported
            owner._unreported = []
            owner._update_alert()
        if found:
            text, spoilt = "; ".join(dict.fromkeys(found)), self._spoilt()
            raise OutOfRangeError(f"{text}. {_advice(spoilt)}" if spoilt else text)

    def collect(self) -> list[Faults]:
        """Clears the flags that concern this executor, and notes what they meant. Returns their owners."""
        owners = [
            each
            for each in dict.fromkeys(owner for _, owner in self.watchlist)
            if each is self or not (each.is_rehearsing or each._written.isdisjoint(self._states.values()))
        ]
        for owner in owners:
            if found := owner._take():
                owner._unreported += found
                owner.spoil(found[0])
        return owners

    def spoil(self, cause: str) -> None:
        """Notes that a run has failed part of the way."""
        for state in () if self.is_rehearsing else self._written:
            state.failure = state.failure or cause
        self._update_alert()

    def mend(self) -> None:
        """Notes that all of this executor's state has been set anew."""
        for state in self._states.values():
            state.failure = ""

    def close(self) -> None:
        """Takes the flags off the watchlist, once no kernel can set them."""
        if found := self._take():
            self.spoil(found[0])
        self.watchlist[:] = [(x, owner) for x, owner in self.watchlist if owner is not self or x is _ALERT]

    def _take(self) -> list[str]:
        found = []
        for flags, meanings in self._flags:
            for position, meaning in enumerate(meanings):
                if flags[position]:
                    flags[position] = 0
                    found.append(meaning)
        return found

    def _spoilt(self) -> list[str]:
        return [name for name, state in self._states.items() if state.failure]

    def _update_alert(self) -> None:
        alert = _ALERT, self
        is_needed = self._unreported or any(state.failure for state in self._written)
        if is_needed and alert not in self.watchlist:
            self.watchlist.append(alert)
        elif not is_needed and alert in self.watchlist:
            self.watchlist.remove(alert)


def _advice(spoilt: Sequence[str]) -> str:
    return f"The state {listed(spoilt)} may now hold wrong values: call `reset_state()` to go on"
