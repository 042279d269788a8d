"""Brings a shard's files to the local disk.

A file's URL decides its folder, which holds the finished copy or the unfinished one:

    <key>.lock
    <key>/<SHA-256, or "whole">/<base name>
    <key>/partial, <key>/origin
"""

import hashlib
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import replaystore as rs
from replaystore_datasets._places import store_at
from replaystore_datasets._retries import StoppedError
from replaystore_datasets._store import Store
from replaystore_datasets._transfer import Transfer
from replaystore_datasets._urls import base_name, is_web, local_path, split

_THREADS = 4
_FILES_AHEAD = 8
# A link that is signed anew names the same file. Any other parameter may be what selects it.
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-amz-[\w-]+|x-goog-[\w-]+|signature|expires|policy|key-pair-id|awsaccesskeyid"
    r"|googleaccessid|sig|se|st)=[^&]*",
    re.IGNORECASE,
)


class _Workers:
    """Unlike an executor's, these threads let a program end while a server is silent."""

    def __init__(self) -> None:
        self.stop = threading.Event()
        self._jobs: SimpleQueue[tuple[Future[None], Callable[[], None]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []

    def submit(self, job: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._jobs.put((future, job))
        if len(self._threads) < _THREADS:
            self._threads.append(threading.Thread(target=self._work, name="download", daemon=True))
            self._threads[-1].start()
        return future

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            try:
                job()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(None)

    def close(self) -> None:
        self.stop.set()
        deadline = time.monotonic() + 0.25
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():  # Garbage is collected in any thread.
                thread.join(max(0, deadline - time.monotonic()))


class Downloads:
    """Keeps remote files under `folder`. Local ones are used where they lie."""

    def __init__(self, folder: Path, storage_options: Mapping[str, Any], force: bool) -> None:
        self._folder, self._options, self._force = folder, dict(storage_options), force
        self._fetched: set[Path] = set()

    def each(self, shards: Sequence[rs.Shard], ahead: bool) -> Iterator[dict[str, Path]]:
        """Each shard's paths in turn. With `ahead`, later shards download meanwhile."""
        jobs: dict[Path, Future[None]] = {}

        def start(shard: rs.Shard) -> None:
            for file in shard.files.values():
                if self._is_missing(file) and (path := self._path(file)) not in jobs:
                    store = store_at(file.url, self._options)
                    jobs[path] = workers.submit(partial(self._fetch, store, file, workers.stop))

        with closing(_Workers()) as workers:
            started = 0
            for number, shard in enumerate(shards):
                paths = {key: self._path(file) for key, file in shard.files.items()}
                # Twice, since a file that came early may have been discarded with another shard.
                for _ in range(2):
                    start(shard)
                    mine = {path: jobs[path] for path in paths.values() if path in jobs}
                    started = max(started, number + 1)
                    while ahead and started < len(shards) and len(jobs) < len(mine) + _FILES_AHEAD:
                        start(shards[started])
                        started += 1
                    for job in wait(mine.values(), return_when=FIRST_EXCEPTION).done:
                        job.result()
                    for path in mine:
                        del jobs[path]
                yield paths

    def discard(self, files: Sequence[rs.DatasetFile]) -> None:
        """Delete the downloaded copies of these files, unless someone is fetching them."""
        for file in files:
            if not local_path(file.url) and (home := self._home(file)).exists():
                with _locked(home, 0) as held:
                    if held:
                        shutil.rmtree(home, ignore_errors=True)

    def _home(self, file: rs.DatasetFile) -> Path:
        path, rest = split(file.url)
        client = self._options.get("client_kwargs") or {}
        server = self._options.get("endpoint_url") or client.get("endpoint_url")
        rest = _SIGNATURE.sub("", rest) if is_web(path) else rest
        key = hashlib.sha256(ascii((path, rest, server)).encode())
        return self._folder / key.hexdigest()[:32]

    def _path(self, file: rs.DatasetFile) -> Path:
        if local := local_path(file.url):
            return local
        name = re.sub(r"[/\\\0]|^\.{0,2}$", "_", base_name(file.url))
        version = re.sub(r"\W", "", file.sha256 or "whole").lower()
        return self._home(file) / version / name

    def _is_missing(self, file: rs.DatasetFile) -> bool:
        if local_path(file.url):
            return False
        path = self._path(file)
        try:
            resized = file.size not in (None, path.stat().st_size)
        except OSError:
            return True
        return resized or (self._force and path not in self._fetched)

    def _fetch(self, store: Store, file: rs.DatasetFile, stop: threading.Event) -> None:
        home, path = self._home(file), self._path(file)
        while not stop.is_set():
            with _locked(home, 0.1) as held:
                if held and self._is_missing(file):  # Or another process has just fetched it.
                    home.mkdir(exist_ok=True)
                    Transfer(store, file, home, stop).save(path)
                    self._fetched.add(path)
                    for outdated in set(home.iterdir()) - {path.parent}:
                        shutil.rmtree(outdated, ignore_errors=True)
                if held:
                    return
        raise StoppedError


@contextmanager
def _locked(home: Path, timeout: float) -> Iterator[bool]:
    """Says whether the lock was free in time, and blames the disk for what fails under it."""
    import filelock

    lock = filelock.FileLock(home.with_suffix(".lock"), timeout=timeout)
    try:
        home.parent.mkdir(parents=True, exist_ok=True)
        with lock:
            yield True
    except filelock.Timeout:
        yield False
    except rs.ReplayStoreError:
        raise
    except OSError as error:
        raise rs.StorageError(
            f"Cannot keep downloads in {home.parent}: {error}. Make room, or choose another root."
        ) from error
