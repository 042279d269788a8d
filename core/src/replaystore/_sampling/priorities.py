"""Each row's priority, in arrays that every process sharing the storage sees."""

import numpy as np

from replaystore._data.dtypes import Array
from replaystore._protocols import Storage
from replaystore._sampling.trees import Highest, padded
from replaystore._storage.ledger import Ledger

_LOG = 1 << 15
_GENERATION, _COVERED, _LOGGED = range(3)


class Priorities:
    """The values, and a log of which were set, from which each process updates its own trees.

    A slot is logged before it is set, and sums are never shared, so a kill at any point leaves
    nothing to repair. Each method needs the storage's lock.
    """

    def __init__(self, storage: Storage) -> None:
        self.values = storage.side_array("priority", padded(len(storage.ledger.last)), np.float64)
        self._log = storage.side_array("priority_log", _LOG, np.int64)
        self._head = storage.side_array("priority_head", 3, np.int64).data.cast("B").cast("q")
        self._highest, self._highest_seen = Highest(self.values), -1
        if self._head[_GENERATION] != storage.ledger.generation + 1:
            self._head[_LOGGED] += _LOG + 1
            self._head[_COVERED] = 0
            self.values[:] = 0
            self._head[_GENERATION] = storage.ledger.generation + 1

    def cover_new_rows(self, ledger: Ledger) -> None:
        """Give rows written since the last call the highest priority that was live before."""
        if self._head[_COVERED] == ledger.newest_write_id:
            return
        changed, self._highest_seen = self.set_since(self._highest_seen)
        self._highest.refresh(changed, None if changed is None else self.values.take(changed))
        self.set(ledger.changed_since(self._head[_COVERED]), self._highest.find() or 1.0)
        self._head[_COVERED] = ledger.newest_write_id

    def set(self, slots: Array, values: Array | float) -> None:
        start, count = self._head[_LOGGED] % _LOG, len(slots)
        if count > _LOG // 2:
            pass  # Readers will find the log too short, and look at every slot.
        elif start + count <= _LOG:
            self._log[start : start + count] = slots
        else:
            self._log[np.arange(start, start + count) % _LOG] = slots
        self._head[_LOGGED] += count
        self.values[slots] = values

    def set_since(self, position: int) -> tuple[Array | None, int]:
        """The slots set since a position in the log, or None if unknown; and today's position."""
        now = self._head[_LOGGED]
        # Half the log, as a killed process may have overwritten entries without counting them.
        if position < 0 or now - position > _LOG // 2:
            return None, now
        start = position % _LOG
        if start + now - position <= _LOG:
            return self._log[start : start + now - position], now
        return self._log[np.arange(position, now) % _LOG], now
