"""Locks between processes. The system releases them when their holder dies."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from weakref import WeakMethod

if sys.platform != "win32":
    from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock


class FolderLock:
    """A reentrant lock for threads and processes, which calls `on_acquire` on each first entry."""

    def __init__(
        self, path: Path, threads: threading.RLock, on_acquire: WeakMethod[Callable[[], None]]
    ) -> None:
        self._path, self._file = path, FileIO(path, "a+")
        self._descriptor = self._file.fileno()
        self._threads = threads
        self._depth = 0
        self._on_acquire = on_acquire

    def __enter__(self) -> None:
        self._threads.acquire()
        self._depth += 1
        if self._depth == 1 and self._descriptor >= 0:
            try:
                flock(self._descriptor, LOCK_EX)
                if (callback := self._on_acquire()) is not None:
                    callback()
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *_: object) -> None:
        try:
            self._depth -= 1
            if not self._depth and self._descriptor >= 0:
                flock(self._descriptor, LOCK_UN)
        finally:
            self._threads.release()

    def close(self) -> None:
        with self._threads:
            self._descriptor = -1
            self._file.close()

    def after_fork(self) -> None:
        """Open the file anew: an inherited descriptor would share the parent's lock."""
        if self._descriptor >= 0:
            self.close()
            self._file = FileIO(self._path, "a+")
            self._descriptor = self._file.fileno()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


class SaveGate:
    """Closed for as long as one process saves or replaces the rows."""

    def __init__(self, path: Path) -> None:
        FileIO(path, "a+").close()
        self._path = path
        self._held: FileIO | None = None

    @property
    def ours(self) -> bool:
        return self._held is not None

    @contextmanager
    def closed(self) -> Iterator[None]:
        with FileIO(self._path, "a+") as file:
            flock(file, LOCK_EX)
            self._held = file
            try:
                yield
            finally:
                self._held = None

    def is_open(self) -> bool:
        try:
            self.wait(LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def wait(self, flags: int = 0) -> None:
        with FileIO(self._path, "a+") as file:
            flock(file, LOCK_SH | flags)

    def abandon(self) -> None:
        if self._held is not None:
            self._held.close()
            self._held = None
