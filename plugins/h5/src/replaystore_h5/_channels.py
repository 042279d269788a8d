"""The file objects through which libhdf5 reads and writes.

libhdf5 can crash or hang on damaged bytes, and after a write that fails. So it is shown neither.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

from replaystore_h5 import _seal
from replaystore_h5._seal import HEADER_BYTES, Sealed, write_at

_CACHED_PAGES = 8


class Channel:
    size = position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def tell(self) -> int:
        return self.position

    def read(self, count: int) -> bytes:
        """h5py recognises a file object by this method, then uses `readinto`."""
        buffer = bytearray(count)
        self.readinto(buffer)
        return bytes(buffer)

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        self._fill(view, self.position)
        self.position += len(view)
        return len(view)

    def _fill(self, view: memoryview, offset: int) -> None:
        raise NotImplementedError


class Source(Channel):
    """Reads a sealed file. `failure` is the error that libhdf5 may have reworded."""

    def __init__(self, sealed: Sealed) -> None:
        self.size = sealed.header.end
        self.failure: Exception | None = None
        self._page = lru_cache(_CACHED_PAGES)(sealed.page)

    def _fill(self, view: memoryview, offset: int) -> None:
        while view:
            if HEADER_BYTES <= offset < self.size:
                number, start = divmod(offset - HEADER_BYTES, _seal.PAGE_BYTES)
                try:
                    piece = memoryview(self._page(number))[start : start + len(view)]
                except OSError as error:
                    self.failure = error
                    raise
            else:
                piece = memoryview(bytes(min(len(view), HEADER_BYTES - offset % HEADER_BYTES)))
            view[: len(piece)] = piece
            view, offset = view[len(piece) :], offset + len(piece)


class Sink(Channel):
    """A local file whose writes never fail: what the disk refuses waits in memory for `drain`.

    So does all that is written before the first `drain`, and in a forked child.
    """

    def __init__(self, descriptor: int, size: int = 0) -> None:
        self.size, self._descriptor, self._owner = size, descriptor, os.getpid()
        self.holding = True
        self._held: list[tuple[int, bytes]] = []

    def _fill(self, view: memoryview, offset: int) -> None:
        done = 0
        while done < len(view):
            count = os.preadv(self._descriptor, [view[done:]], offset + done)
            if not count:
                view[done:] = bytes(len(view) - done)
                break
            done += count
        for start, content in self._held:
            low, high = max(start, offset), min(start + len(content), offset + len(view))
            if low < high:
                view[low - offset : high - offset] = memoryview(content)[low - start : high - start]

    def write(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if os.getpid() != self._owner:
            self.holding = True
        if not self.holding:
            try:
                write_at(self._descriptor, view, self.position)
            except OSError:
                self.holding = True
        if self.holding:
            self._held.append((self.position, bytes(view)))
        self.position += len(view)
        self.size = max(self.size, self.position)
        return len(view)

    def truncate(self, size: int) -> None:
        self.size = size

    def flush(self) -> None:
        """libhdf5 calls this, but nothing is buffered and `seal` does the syncing."""

    def drain(self) -> None:
        """Write what is held, or raise what the disk says to that."""
        while self._held:
            offset, content = self._held[0]
            write_at(self._descriptor, content, offset)
            del self._held[0]
        self.holding = False

    def settle(self) -> int:
        """Put the file exactly as libhdf5 believes it to be, and return its size."""
        self.drain()
        os.ftruncate(self._descriptor, self.size)
        return self.size


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and SIGTERM handlers, whose exceptions libhdf5 would see as failed I/O."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if callable(handler := signal.getsignal(number)):
                    stack.enter_context(_put_off(number, handler))
        yield


@contextmanager
def _put_off(number: int, handler: Any) -> Iterator[None]:
    caught: list[Any] = []
    signal.signal(number, lambda _, frame: caught.append(frame))
    try:
        yield
    finally:
        signal.signal(number, handler)
        if caught:
            handler(number, caught[0])
