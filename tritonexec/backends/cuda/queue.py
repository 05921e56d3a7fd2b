"""One executor's work on one GPU, kept in order whichever streams it is queued on."""

from __future__ import annotations

from collections import deque

from cuda.bindings import driver

from tritonexec.backends.cuda.gpu import Event, Gpu, check


class Queue:
    """All work queued so far precedes the end of `stream`, because a change of stream waits for the last."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.stream = gpu.current_stream()
        self.handle = driver.CUstream(self.stream)
        self._handover = Event(gpu)
        self._held: deque[tuple[Event, object]] = deque()
        self._untracked: list[object] = []  # Handed over while no event could be recorded.

    def join(self) -> bool:
        """Puts what is next queued on the current stream behind the work so far.

        Returns false if that stream is being captured: a capture cannot wait for work outside it.
        """
        stream = self.gpu.current_stream()
        if self.gpu.is_capturing(stream):
            return False
        if stream != self.stream:
            if not self.gpu.is_capturing(self.stream):
                self._handover.record(self.stream)
                with self.gpu.current():
                    check(driver.cuStreamWaitEvent(stream, self._handover.handle, 0))
            self.stream, self.handle = stream, driver.CUstream(stream)
        return True

    def hold(self, *things: object) -> None:
        """Keeps `things` alive until the work so far is done, and drops what earlier work needed."""
        self._untracked += things
        if not (self._untracked or self._held) or self.gpu.is_capturing(self.stream):
            return
        with self.gpu.current():
            if not driver.cuStreamQuery(self.handle)[0]:
                self._held.clear()
                self._untracked.clear()
            event = None
            while self._held and not driver.cuEventQuery(self._held[0][0].handle)[0]:
                event = self._held.popleft()[0]
        if self._untracked:
            event = event or Event(self.gpu)
            event.record(self.stream)
            self._held.append((event, self._untracked))
            self._untracked = []

    def wait(self) -> None:
        """Returns when the work so far is done."""
        if self.gpu.is_reachable and not self.gpu.is_capturing(self.stream):
            with self.gpu.current():
                check(driver.cuStreamSynchronize(self.handle))
            self._held.clear()
            self._untracked.clear()
            self.gpu.collect()
