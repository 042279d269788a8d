"""Keeps TorchRL's writer, which picks the slots, in step with the storage's own write position."""

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torchrl.data import RoundRobinWriter

import replaystore as rs


def round_robin_writers(buffers: Iterable[Any]) -> list[Any]:
    writers = (getattr(buffer, "_writer", None) for buffer in buffers)
    return [writer for writer in writers if isinstance(writer, RoundRobinWriter)]


def align(buffers: Iterable[Any], storage: rs.Storage, refused: int = 0) -> None:
    """Point the writers at the next slot, and take back the count of rows that were refused."""
    writers = round_robin_writers(buffers)
    for writer in writers:
        if refused and len(writers) == 1:  # Of several, there is no telling which one wrote.
            writer._write_count = max(writer._write_count - refused, 0)  # noqa: SLF001
        writer._cursor = storage.ledger.cursor  # noqa: SLF001


class Appender:
    """Adds rows as a buffer does. Assigning would leave episodes and the write position behind."""

    def __init__(self, storage: rs.Storage) -> None:
        self._choice = _ChosenSlots()
        self._buffer = rs.ReplayBuffer(storage, writer=self._choice)

    def append(self, slots: NDArray[Any], data: Any) -> None:
        self._choice.local.slots = slots.reshape(-1)
        (self._buffer.extend if slots.ndim else self._buffer.add)(data)


class _ChosenSlots:
    """A writer that checks TorchRL's choice under the storage's lock."""

    def __init__(self) -> None:
        self.local = threading.local()

    def place(self, storage: rs.Storage, columns: rs.Columns, count: int) -> range | NDArray[Any]:
        slots: NDArray[Any] = self.local.slots
        cursor, capacity = storage.ledger.cursor, storage.capacity
        if len(slots) != count:
            raise rs.SchemaError(f"TorchRL chose {len(slots)} slots, but there are {count} rows.")
        ring = np.arange(cursor, cursor + count)
        if not np.array_equal(slots, ring % capacity if capacity else ring):
            raise rs.SlotError(
                f"TorchRL would write from slot {slots[0]}, but the next slot is {cursor}: rows "
                "were added or loaded without this buffer. Nothing was written, and the buffer "
                "has now caught up. Repeat the write."
            )
        return range(cursor, cursor + count) if cursor + count <= (capacity or 2**63) else slots
