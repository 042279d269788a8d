"""Writers decide which slots new rows take."""

import numpy as np

from replaystore._data.dtypes import Array, Columns
from replaystore._errors import ReadOnlyError
from replaystore._plugins.components import Component
from replaystore._protocols import Storage

READ_ONLY = "This buffer is read-only. To change its rows, copy them into another buffer."


class RoundRobin(Component):
    """Fills the slots in order, then overwrites the oldest row."""

    def place(self, storage: Storage, columns: Columns, count: int) -> range | Array:
        cursor, capacity = storage.ledger.cursor, storage.capacity
        if capacity is None or cursor + count <= capacity:
            return range(cursor, cursor + count)
        return np.arange(cursor, cursor + count) % capacity


class Immutable(Component):
    """Refuses to add, assign or clear."""

    read_only = True

    def place(self, storage: Storage, columns: Columns, count: int) -> range | Array:
        raise ReadOnlyError(READ_ONLY)
