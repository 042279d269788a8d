"""Keeps each writer's episodes apart, and carries them across a checkpoint."""

import threading
from typing import Any
from weakref import WeakSet

from replaystore._buffer.settings import Settings
from replaystore._errors import ConfigError
from replaystore._protocols import Storage, Writer
from replaystore._storage.stream import Stream


class WriterStreams:
    """A stream for each `writer_id`, and one for each thread that writes without one."""

    def __init__(self, storage: Storage, writer: Writer, settings: Settings) -> None:
        self._storage, self._arguments = storage, (writer, settings.done_key, settings.num_envs)
        self._local = threading.local()
        self._of_threads: WeakSet[Stream] = WeakSet()
        self._named: dict[str | int, Stream] = {}
        # The last thread's stream is kept after it ends. A loaded one waits here for a thread.
        self._latest: Stream | None = None
        self._unclaimed: Stream | None = None

    def get(self, writer_id: str | int | None) -> Stream:
        if writer_id is not None:
            if type(writer_id) not in (str, int):
                raise ConfigError(f"writer_id must be a str or an int, not {writer_id!r:.80}.")
            return self._named.get(writer_id) or self._named.setdefault(writer_id, self._new())
        stream: Stream | None = getattr(self._local, "stream", None)
        if stream is None or self._unclaimed is not None:
            with self._storage.lock:
                stream, self._unclaimed = self._unclaimed or stream or self._new(), None
                self._local.stream = stream
                self._of_threads.add(stream)
        self._latest = stream
        return stream

    def _new(self) -> Stream:
        return Stream(*self._arguments)

    def open_episodes(self) -> list[tuple[str | int | None, list[Any]]]:
        """Each writer's tails. Threads have no lasting name, so two of them are not told apart."""
        threads = [self._unclaimed] if self._unclaimed else list(self._of_threads)
        streams: list[tuple[Any, Stream]] = [(None, s) for s in threads if self._is_open(s)]
        streams = streams if len(streams) == 1 else []
        streams += [(name, s) for name, s in list(self._named.items()) if self._is_open(s)]
        return [(name, [(int(e), int(step)) for e, step in s.tails]) for name, s in streams]

    def _is_open(self, stream: Stream) -> bool:
        current = stream.generation == self._storage.ledger.generation
        return current and any(episode for episode, _ in stream.tails)

    def resume(self, open_episodes: list[Any]) -> None:
        self._unclaimed = None
        for writer_id, tails in open_episodes:
            stream = self._new()
            stream.sync(self._storage, self._storage.schema)
            pairs = zip(tails, stream.tails, strict=True)
            stream.restart([(int(episode), int(step)) for (episode, step), _ in pairs])
            if not all(
                0 <= n <= self._storage.ledger.newest_write_id for t in stream.tails for n in t
            ):
                raise ValueError("an open episode lies beyond the rows")
            if writer_id is None:
                self._unclaimed = stream
            else:
                self._named[writer_id] = stream
