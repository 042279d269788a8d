"""A file or folder at any fsspec URL, with the few operations that checkpoints need."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import fsspec
from fsspec.implementations.local import LocalFileSystem

from replaystore._errors import ConfigError, PluginError, ReplayStoreError, StorageError

Url = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    fs: Any
    path: str

    @classmethod
    def of(cls, url: Url, storage_options: Mapping[str, Any] | None = None) -> Self:
        if not isinstance(url, str | os.PathLike) or not os.fspath(url):
            raise ConfigError(f"A checkpoint's place is a path or a URL, not {url!r:.80}.")
        text = os.fspath(url)
        if "://" not in text:
            return cls(LocalFileSystem(), Path(text).expanduser().absolute().as_posix())
        try:
            fs, path = fsspec.url_to_fs(text, **(storage_options or {}))
        except ImportError as error:
            raise PluginError(f"Cannot reach {text}: {error}") from error
        except (ValueError, TypeError) as error:
            raise ConfigError(f"Cannot reach {text}: {error}") from error
        return cls(fs, path.rstrip("/"))

    @property
    def local(self) -> Path | None:
        """The path, if it is on a local disk."""
        return Path(self.path) if isinstance(self.fs, LocalFileSystem) else None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, path=self.path.rpartition("/")[0] or "/")

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path if self.local else str(self.fs.unstrip_protocol(self.path))

    @contextmanager
    def _remote(self) -> Iterator[Any]:
        """Each remote client has exceptions of its own, and a cache that other savers outdate."""
        try:
            self.fs.invalidate_cache()
            yield self.fs
        except (OSError, ReplayStoreError):
            raise
        except Exception as error:
            raise OSError(f"{self}: {error!r}") from error

    def size(self) -> int | None:
        """The file's size, or None if there is no file here."""
        with suppress(FileNotFoundError, NotADirectoryError), self._remote() as fs:
            info = fs.info(os.path.realpath(self.path) if self.local else self.path)
            return int(info["size"]) if info["type"] == "file" else None
        return None

    def listing(self) -> dict[str, int]:
        """The names in this folder with their sizes; none if it does not exist."""
        with suppress(FileNotFoundError, NotADirectoryError), self._remote() as fs:
            found = {e["name"].rstrip("/"): e["size"] or 0 for e in fs.ls(self.path, detail=True)}
            return {path.rpartition("/")[2]: n for path, n in found.items() if path != self.path}
        return {}

    def read(self, limit: int) -> bytes:
        """Up to `limit` bytes from the start of the file."""
        if local := self.local:
            if local.exists() and not local.is_file():
                raise FileNotFoundError(f"{self} is not a regular file")
            with local.open("rb", buffering=0) as file:
                return file.readall() if local.stat().st_size <= limit else file.read(limit)
        size = self.size()
        if size is None:
            raise FileNotFoundError(str(self))
        with self._remote() as fs:
            return bytes(fs.cat_file(self.path, start=0, end=min(size, limit))) if size else b""

    def write(self, parts: Iterable[Any]) -> None:
        """Write the file, and return once its content is durable."""
        if local := self.local:
            with local.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
        else:
            with self._remote() as fs:
                fs.pipe_file(self.path, b"".join(parts))

    def upload(self, source: Path) -> None:
        """Copy a local file of any size to this remote location."""
        with self._remote() as fs:
            fs.put_file(str(source), self.path)

    def make_folder(self) -> None:
        local = self.local
        if local is None:
            with self._remote() as fs:
                fs.makedirs(self.path, exist_ok=True)
        elif not local.is_dir():
            self.parent.make_folder()
            local.mkdir(exist_ok=True)
            self.parent.sync()

    def sync(self) -> None:
        """Make a local file's content, or a local folder's entries, survive a power loss."""
        if self.local and os.name == "posix":
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def remove(self) -> None:
        """Delete a file or a whole folder, if it is there."""
        local = self.local
        with suppress(FileNotFoundError), self._remote() as fs:
            if local is None:
                fs.rm(self.path, recursive=True)
            elif local.is_dir() and not local.is_symlink():
                shutil.rmtree(local)
            else:
                local.unlink()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this local file as a lock that dies with its holder. Remote stores have none."""
        if self.local is None:
            yield
            return
        import filelock  # Only savers pay for this import.

        lock = filelock.FileLock(self.path, timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise StorageError(
                f"Another save to {self.parent} is in progress. Wait for it, or save elsewhere."
            ) from None
        try:
            yield
        finally:
            lock.release()
