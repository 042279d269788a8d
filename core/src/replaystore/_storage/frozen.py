"""A view of the rows as they were at one moment, read while writing goes on."""

import threading
from collections.abc import Iterator

import numpy as np

from replaystore._data.chunks import CHUNK_BYTES, concatenate, take
from replaystore._data.dtypes import Array, Columns
from replaystore._data.values import columns_size
from replaystore._protocols import Storage

KEPT_BYTES = 64 << 20
_BLOCK_BYTES = 64 << 10


class FrozenRows:
    """Reads the rows once, in slot order.

    Before a write replaces rows that are still to be read, their block is copied aside. Once the
    copies fill their budget, the writer waits until the reader has moved on.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self.length = self._position = self._kept_bytes = 0
        self._kept: dict[int, Columns] = {}
        self._moved = threading.Event()

    def begin(self) -> None:
        """Fix the moment. Call it with the storage locked."""
        storage, ledger = self._storage, self._storage.ledger
        self.schema, self.length, self.cursor = storage.schema, len(storage), ledger.cursor
        self.write_id, self.added = ledger.newest_write_id, ledger.added
        self.generation = ledger.generation
        # Halves the bookkeeping in a checkpoint for all but the longest runs.
        self._integer = np.uint32 if self.write_id < 2**32 else np.int64
        probes = np.unique(np.linspace(0, self.length - 1, min(self.length, 4), dtype=np.int64))
        self._row_bytes = columns_size(self._read(probes)) // len(probes) if self.length else 1
        self._block_rows = max(1, _BLOCK_BYTES // self._row_bytes)

    def finish(self) -> None:
        self._position = self.length
        self._kept.clear()
        self._moved.set()

    def preserve(self, slots: Array) -> bool:
        """Copy what a write to `slots` would destroy, or return False if the writer must wait."""
        pending = slots[(slots >= self._position) & (slots < self.length)]
        if not len(pending):
            return True
        size = self._block_rows
        for block in np.unique(pending // size).tolist():
            if block not in self._kept:
                if self._kept_bytes >= KEPT_BYTES:
                    return False
                rows = np.arange(block * size, min((block + 1) * size, self.length))
                self._kept[block] = self._read(rows)
                self._kept_bytes += columns_size(self._kept[block])
        return True

    def wait(self) -> None:
        """Pause a writer, which holds no lock, until it is worth trying again."""
        self._moved.wait(0.05)
        self._moved.clear()

    def count_since(self, write_id: int) -> int:
        """At least the number of rows that `chunks(write_id)` yields."""
        with self._storage.lock:
            return int(np.count_nonzero(self._storage.ledger.write_id[: self.length] > write_id))

    def chunks(self, since: int = 0) -> Iterator[Columns]:
        """The rows written after a write id, with their bookkeeping, in chunks of bounded size."""
        pieces: list[Columns] = []
        held, row_bytes, blocks = 0, self._row_bytes, 4
        while self._position < self.length:
            if self.schema and all(f.kind == "tensor" for f in self.schema.fields.values()):
                blocks = CHUNK_BYTES
            fitting = (CHUNK_BYTES - held) // (row_bytes * self._block_rows) + 1
            blocks = min(fitting, 2 * blocks)  # Rows of varying size may be larger further on.
            if window := self._next_window(blocks, since):
                size = sum(map(columns_size, window))
                row_bytes = max(self._row_bytes, size // sum(len(p["@slot"]) for p in window))
                pieces, held = pieces + window, held + size
            if pieces and (held >= CHUNK_BYTES or self._position >= self.length):
                chunk, pieces, held = concatenate(pieces), [], 0
                yield chunk

    def _next_window(self, blocks: int, since: int) -> list[Columns]:
        size, pieces = self._block_rows, []
        with self._storage.lock:
            start = self._position
            stop = min(start + blocks * size, self.length)
            for block in sorted(block for block in self._kept if block * size < stop):
                kept = self._kept.pop(block)
                self._kept_bytes -= columns_size(kept)
                pieces += self._live(start, block * size, since)
                pieces.append(take(kept, kept["@write_id"] > since))
                start = (block + 1) * size
            pieces += self._live(start, stop, since)
            self._position = stop
        self._moved.set()
        return [piece for piece in pieces if len(piece["@slot"])]

    def _live(self, start: int, stop: int, since: int) -> list[Columns]:
        slots = start + np.flatnonzero(self._storage.ledger.write_id[start:stop] > since)
        return [self._read(slots)] if len(slots) else []

    def _read(self, slots: Array) -> Columns:
        columns = self._storage.read(slots, tuple(self.schema.fields) if self.schema else ())
        columns["@slot"] = slots.astype(self._integer)
        for name, marks in self._storage.ledger.marks.items():
            column = marks.take(slots)
            columns[f"@{name}"] = column if name == "last" else column.astype(self._integer)
        return columns
