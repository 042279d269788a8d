"""Puts a saved table into a storage."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from replaystore._checkpoint.hooks import HookSet
from replaystore._checkpoint.manifest import MAIN, Saved, Table
from replaystore._checkpoint.objects import decode_objects
from replaystore._checkpoint.progress import with_progress
from replaystore._checkpoint.row_functions import apply_functions
from replaystore._checkpoint.rows import saved_rows
from replaystore._checkpoint.snapshot import remember_save
from replaystore._data.chunks import take
from replaystore._data.dtypes import Array, Columns
from replaystore._data.leaves import LeafConverter
from replaystore._data.schema import Schema
from replaystore._errors import ConfigError, CorruptionError
from replaystore._protocols import Storage


class Placement:
    """Where saved rows go: the same slots if the capacity is the same, else oldest first."""

    def __init__(self, table: Table, capacity: int | None, keep_newest: bool) -> None:
        self._saved = table.length
        self.length = min(table.length, capacity or table.length)
        if self.length < table.length and not keep_newest:
            raise ConfigError(
                f"The checkpoint has {table.length} rows, but the capacity is {capacity}. Use a "
                "larger capacity, or pass keep_newest=True to drop the oldest rows."
            )
        same = capacity == table.capacity
        self._oldest = table.cursor if not same and table.length == table.capacity else 0
        self.cursor = table.cursor if same else self.length % (capacity or self.length + 1)
        self.unmoved = not self._oldest and self.length == table.length

    def relocate(self, slots: Array) -> Array:
        """The new slot of each saved slot, or -1 if its row is dropped."""
        slots = np.asarray(slots, np.int64)
        if slots.size and not 0 <= slots.min() <= slots.max() < self._saved:
            raise CorruptionError("The saved state refers to slots that the checkpoint lacks.")
        if self.unmoved:
            return slots
        age_order: Array = (slots - self._oldest) % self._saved
        return (age_order - (self._saved - self.length)).clip(min=-1)


@contextmanager
def restoring(
    storage: Storage, saved: Saved, name: str, hooks: HookSet, keep_newest: bool, allow_pickle: bool
) -> Iterator[Placement]:
    """Load the rows, and keep the storage locked for the caller to load what goes with them."""
    table = saved.manifest.tables[name]
    placement = Placement(table, storage.capacity, keep_newest)
    chain = hooks.matching(table.hooks)

    def read(label: str) -> tuple[Schema | None, Iterator[Columns]]:
        chunks = with_progress(saved_rows(saved, name, chain), table.length, label)
        if (stored := table.row_schema) is None:
            return None, chunks
        chunks = (decode_objects(chunk, stored, allow_pickle) for chunk in chunks)
        given, chunks = apply_functions(hooks.on_load, stored, chunks)
        schema = storage.adapt(given)
        return schema, (_conform(chunk, given, schema) for chunk in chunks)

    if len(storage):  # Rows are given up only for a checkpoint that is known to load.
        for _ in read("Checking")[1]:
            pass
    schema, chunks = read("Loading")
    with storage.replacing(schema):
        ledger = storage.ledger
        for chunk in chunks:
            _write(storage, chunk, placement)
        ledger.restart(placement.length, placement.cursor, table.write_id, table.added)
        if placement.unmoved and schema == table.row_schema and not hooks.on_load and name == MAIN:
            remember_save(storage, saved.manifest.token)
        yield placement


def _conform(chunk: Columns, given: Schema, wanted: Schema) -> Columns:
    """Convert the columns that the storage's own `schema=` declares differently."""
    for name, path in wanted.paths().items() if wanted is not given else ():
        if wanted.fields[name] != given.fields[name]:
            column = chunk[name]
            convert = LeafConverter(path, wanted.fields[name], keep_device=False)
            chunk[name] = convert(
                list(column) if column.dtype == object else column, (len(column),)
            )
    return chunk


def _write(storage: Storage, chunk: Columns, placement: Placement) -> None:
    slots = placement.relocate(chunk.pop("@slot"))
    if not placement.unmoved:
        order = np.argsort(slots)[np.count_nonzero(slots < 0) :]
        slots, chunk = slots[order], take(chunk, order)
    if not len(slots):
        return
    first, last = int(slots[0]), int(slots[-1])
    where = slice(first, last + 1) if last - first == len(slots) - 1 else slots
    storage.ledger.reserve(last + 1)
    for name, marks in storage.ledger.marks.items():
        marks[where] = chunk.pop(f"@{name}")
    storage.write(slots, chunk)
