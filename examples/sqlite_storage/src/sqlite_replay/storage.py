"""Rows in a temporary SQLite database, one blob for each field of each slot."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

import replaystore as rs


class SqliteStorage(rs.BaseStorage):
    class Options(rs.StorageOptions):
        cache_mb: rs.Count = 64

    def open(self) -> None:
        # "" is a private file that SQLite deletes. The storage's lock keeps threads apart.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute(f"PRAGMA cache_size = -{self.options.cache_mb * 1024}")
        self._db.execute("CREATE TABLE cells (slot, field, blob, PRIMARY KEY (slot, field))")

    def allocate(self, schema: rs.Schema) -> None:
        # Numbers stand for the names, which may be any text at all.
        self._fields = {name: (n, field) for n, (name, field) in enumerate(schema.fields.items())}
        with self._db:
            self._db.execute("DELETE FROM cells")

    def read(self, slots: NDArray[Any], keys: Sequence[str]) -> rs.Columns:
        columns, query = {}, "SELECT blob FROM cells WHERE slot = ? AND field = ?"
        for name in keys:
            number, field = self._fields[name]
            column = columns[name] = field.empty(len(slots))
            for row, slot in enumerate(slots.tolist()):
                column[row] = field.decode(self._db.execute(query, (slot, number)).fetchone()[0])
        return columns

    def write(self, slots: NDArray[Any], columns: rs.Columns) -> None:
        cells = (
            (slot, number, field.encode(value))
            for name, (number, field) in self._fields.items()
            for slot, value in zip(slots.tolist(), columns[name], strict=True)
        )
        with self._db:
            self._db.executemany("REPLACE INTO cells VALUES (?, ?, ?)", cells)

    def close(self) -> None:
        super().close()
        self._db.close()
