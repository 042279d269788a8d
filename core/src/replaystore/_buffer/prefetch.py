"""Draws batches ahead of time in a thread."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar

from replaystore._errors import EmptyError

Batch = TypeVar("Batch")


class Prefetcher(Generic[Batch]):
    """Keeps `depth` batches coming, in the order that they were drawn."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._pool = ThreadPoolExecutor(1, "replaystore-prefetch")
        self._queue: deque[Future[Batch]] = deque()
        self._lock = threading.Lock()
        self._generation = -1

    def next(self, draw: Callable[[], Batch], generation: int) -> Batch:
        """Return a batch drawn from this generation of the rows."""
        with self._lock:
            if generation != self._generation:
                self._discard()
                self._generation = generation
            batch = self._oldest(draw)
            while len(self._queue) < self._depth:
                self._queue.append(self._pool.submit(draw))
            return batch

    def _oldest(self, draw: Callable[[], Batch]) -> Batch:
        while self._queue:
            with suppress(EmptyError):  # There may be enough rows by now.
                return self._queue.popleft().result()
        return draw()

    def discard(self) -> None:
        """Drop the batches drawn so far, and wait for the one being drawn."""
        with self._lock:
            self._discard()

    def _discard(self) -> None:
        for future in [future for future in self._queue if not future.cancel()]:
            future.exception()
        self._queue.clear()

    def close(self) -> None:
        self.discard()
        self._pool.shutdown()
