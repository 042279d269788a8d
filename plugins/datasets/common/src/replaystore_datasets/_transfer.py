"""Downloads one file, and continues where an earlier attempt ended if that is safe."""

import hashlib
import itertools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import replaystore as rs
from replaystore_datasets._reading import refuse_stand_in
from replaystore_datasets._retries import StoppedError, TransientError, retrying
from replaystore_datasets._store import Body, Store


class Transfer:
    """Its caller holds the lock on `folder`, where the unfinished file is kept."""

    def __init__(
        self, store: Store, file: rs.DatasetFile, folder: Path, stop: threading.Event
    ) -> None:
        self._store, self._file, self._stop = store, file, stop
        self._partial, self._origin = folder / "partial", folder / "origin"

    def save(self, target: Path) -> None:
        expected = (self._file.sha256 or "").lower()
        # The first try may have built on a damaged part, or met a passing fault.
        for _ in range(2):
            found = retrying(self._attempt, self._stop, self._held)
            if found == expected:
                target.parent.mkdir(exist_ok=True)
                os.replace(self._partial, target)
                self._origin.unlink()
                return
            self._partial.unlink()
        raise self._damaged(f"its SHA-256 is {found}, not {expected}")

    def _damaged(self, how: str) -> rs.CorruptionError:
        return rs.CorruptionError(
            f"{self._store.shown} is not the file that was listed: {how}. "
            "It is damaged, or has just changed. Try again, or use another mirror."
        )

    def _held(self) -> int:
        return self._partial.stat().st_size if self._partial.exists() else 0

    def _identity(self, body: Body) -> str:
        """What two replies must share for their bytes to be joined. Empty if nothing tells."""
        version = self._file.sha256 or body.version
        return json.dumps([version, body.size]) if version else ""

    def _attempt(self) -> str:
        origin = self._origin.read_text(errors="replace") if self._origin.exists() else ""
        for start in (self._held() if origin else 0, 0):
            with self._store.open(start) as body:
                if body.start == 0 or (body.start == start and self._identity(body) == origin):
                    return self._receive(body)
        raise TransientError(f"The server sent a part of {self._store.shown} that nobody asked for")

    def _receive(self, body: Body) -> str:
        """Returns the SHA-256, or "" if there is none to compare it with."""
        first = next(body.chunks, b"")
        if self._stop.is_set():
            raise StoppedError
        if not body.start:  # Before anything is overwritten.
            refuse_stand_in(first, self._store.shown)
        size = body.size if self._file.size is None else self._file.size
        if body.size not in (None, size):
            raise self._damaged(f"it has {body.size} bytes, not {size}")
        digest = hashlib.sha256() if self._file.sha256 else None
        with (
            self._partial.open("r+b" if body.start else "w+b") as out,
            _progress(self._store.shown, body.start, size) as advance,
        ):
            if not body.start:
                self._origin.write_text(self._identity(body))
            while digest and (block := out.read(1 << 20)) and not self._stop.is_set():
                digest.update(block)
            out.seek(body.start)
            for chunk in itertools.chain([first], body.chunks):
                if self._stop.is_set():
                    raise StoppedError
                if size is not None and out.tell() + len(chunk) > size:
                    raise self._damaged(f"it has more than {size} bytes")
                out.write(chunk)
                advance(len(chunk))
                if digest:
                    digest.update(chunk)
            if out.tell() < (size or 0):
                raise TransientError(
                    f"{self._store.shown} ended after {out.tell()} of {size} bytes"
                )
            out.flush()
            os.fsync(out.fileno())
        return digest.hexdigest() if digest else ""


@contextmanager
def _progress(name: str, start: int, size: int | None) -> Iterator[Callable[[int], object]]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield int
        return
    from tqdm import tqdm

    label = name if len(name) <= 40 else f"...{name[-37:]}"
    with tqdm(desc=label, initial=start, total=size, unit="B", unit_scale=True, leave=False) as bar:
        yield bar.update
