"""Where converted datasets are kept, and how one appears whole or not at all."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

import replaystore as rs
from replaystore.formats import checksum, dump_document, failing_as, parse_document
from replaystore_datasets._metadata import FORMAT_VERSION, Model
from replaystore_datasets._rows import CachedRows, read_contents
from replaystore_datasets._writing import sync


def default_root() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("REPLAYSTORE_DATASETS") or Path(caches, "replaystore", "datasets")
    return Path(root).expanduser().absolute()


def digest(value: Any) -> str:
    return checksum(json.dumps(value, sort_keys=True).encode())


def writing_to(folder: Path) -> AbstractContextManager[None]:
    return failing_as(f"write the dataset cache in {folder}")


class Current(Model):
    """The folder in use. `inputs` sums up the files it came from, if they can change under it."""

    token: str
    inputs: str | None


class Entry:
    """The cache of one dataset under one set of options."""

    def __init__(self, root: Path, source: str, label: str, key: Any) -> None:
        source, label = (re.sub(r"[^A-Za-z0-9_-]+", "_", name)[-60:] for name in (source, label))
        self.folder = root / source / f"{label}-{digest(key)}"
        self._pointer = self.folder / "current.json"

    def current(self) -> Current | None:
        try:
            raw = self._pointer.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return parse_document(raw, Current, FORMAT_VERSION, str(self._pointer))

    def open(self, current: Current) -> CachedRows:
        try:
            return CachedRows(self.folder / f"rows-{current.token}")
        except rs.CorruptionError:
            if (newer := self.current()) is None or newer == current:
                raise
            return self.open(newer)  # Another process replaced it meanwhile.

    @contextmanager
    def locked(self) -> Iterator[None]:
        with writing_to(self.folder):
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{self.folder}.lock"):
                yield

    def fill(
        self, write: Callable[[Path], None], inputs: str | None, keep_others: bool = False
    ) -> CachedRows:
        """Write new rows and switch to them, under the lock.

        With `keep_others`, earlier folders stay unless they hold the same rows.
        """
        token = secrets.token_hex(8)
        draft, rows = self.folder / "draft", self.folder / f"rows-{token}"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            write(draft)
            draft.rename(rows)
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            with suppress(OSError):
                self.folder.rmdir()
            raise
        staged = self._pointer.with_suffix(".next")
        staged.write_bytes(dump_document(Current(token=token, inputs=inputs), FORMAT_VERSION))
        sync(staged)
        sync(self.folder)
        staged.replace(self._pointer)
        sync(self.folder)
        opened = CachedRows(rows)
        for other in set(self.folder.glob("rows-*")) - {rows}:
            if not keep_others or _holds(other, opened.metadata.fingerprint):
                shutil.rmtree(other, ignore_errors=True)
        return opened


def find_rows(fingerprint: str, hint: Path, root: Path) -> CachedRows | None:
    """Rows with this fingerprint: where they were last seen, or anywhere in the cache."""
    for folders in ([hint], hint.parent.glob("rows-*"), root.glob("*/*/rows-*")):
        for folder in folders:
            if _holds(folder, fingerprint):
                return CachedRows(folder)
    return None


def _holds(folder: Path, fingerprint: str) -> bool:
    with suppress(OSError):
        return read_contents(folder).metadata.fingerprint == fingerprint
    return False
