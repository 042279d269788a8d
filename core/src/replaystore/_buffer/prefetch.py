"""Draws batches ahead of time in a thread."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from replaystore._errors import EmptyError

Batch = tuple[Any, Any, bool]  # Rows, info, and whether an epoch ends with them.


class Prefetcher:
    """Keeps `depth` batches coming, in the order that they were drawn."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._pool = ThreadPoolExecutor(1, "replaystore-prefetch")
        self._queue: deque[Future[Batch]] = deque()
        self._lock = threading.Lock()
        self._generation = -1
        self._between_epochs = False

    def next(self, draw: Callable[[], Batch], generation: int) -> Batch:
        """Return a batch drawn from this generation of the rows."""
        with self._lock:
            if generation != self._generation:
                self._discard()
                self._generation = generation
            batch = self._oldest(draw)
            while len(self._queue) < self._depth and not batch[2]:
                self._queue.append(self._pool.submit(self._draw_ahead, draw))
            return batch

    def _oldest(self, draw: Callable[[], Batch]) -> Batch:
        while self._queue:
            with suppress(EmptyError):  # There may be enough rows by now.
                return self._queue.popleft().result()
        self._between_epochs = False
        return draw()

    def _draw_ahead(self, draw: Callable[[], Batch]) -> Batch:
        """Leave the next epoch until it is asked for, so that it has the rows added by then."""
        if self._between_epochs:
            raise EmptyError
        batch = draw()
        self._between_epochs = batch[2]
        return batch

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
