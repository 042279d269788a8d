"""Keeps TorchRL's writer, which picks the slots, in step with the storage's own write position."""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDictBase
from torchrl.data import RoundRobinWriter

import replaystore as rs
from replaystore_torchrl._trajectories import IDS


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


def align_after(method: str, buffers: Iterable[Any], storage: rs.Storage) -> None:
    """Align now, and once more after each writer's next `loads` or `load_state_dict`.

    A buffer restores its writer after its storage, and offers no hook. The saved cursor is wrong
    if the rows came from another capacity or from several dimensions.
    """
    align(buffers, storage)
    for writer in round_robin_writers(buffers):
        setattr(writer, method, partial(_restore_writer, writer, method, storage))


def _restore_writer(writer: Any, method: str, storage: rs.Storage, saved: Any) -> None:
    delattr(writer, method)
    getattr(writer, method)(saved)
    writer._cursor = storage.ledger.cursor  # noqa: SLF001


class Appender:
    """Adds rows as a buffer does. Assigning would leave episodes and the write position behind."""

    def __init__(self, storage: rs.Storage) -> None:
        self._choice = _ChosenSlots()
        self._buffer = rs.ReplayBuffer(storage, writer=self._choice)
        self._tail = _Tail()

    def append(self, slots: NDArray[Any], data: Any) -> None:
        self._choice.local.slots = slots.reshape(-1)
        write = self._buffer.extend if slots.ndim else self._buffer.add
        ids = data.get(IDS, None) if isinstance(data, TensorDictBase) else None
        if ids is None or not slots.size or ids.numel() != slots.size:
            write(data)
            return
        with self._buffer.storage.lock:
            write(data)
            self._separate(slots.reshape(-1), ids.numpy(force=True).reshape(-1))

    def _separate(self, slots: NDArray[Any], ids: NDArray[Any]) -> None:
        """Begin an episode wherever the trajectory changes, as between flattened environments.

        The marks are corrected in place, since a write for each run could be refused halfway.
        """
        ledger, tail = self._buffer.storage.ledger, self._tail
        whole = len(slots) <= ledger.length
        slots, ids = slots[-ledger.length :], ids[-ledger.length :]
        begins = ledger.step[slots] == 0
        begins[0] |= not whole or ids[0] != tail.trajectory
        begins[1:] |= ids[1:] != ids[:-1]
        rows = np.arange(len(slots))
        first = np.maximum.accumulate(np.where(begins, rows, -1))  # -1 carries on the last write.
        episodes = np.where(first < 0, tail.episode, ledger.write_id[slots[first]])
        steps = np.where(first < 0, tail.step + 1 + rows, rows - first)
        ledger.episode[slots], ledger.step[slots] = episodes, steps
        tail.trajectory, tail.episode, tail.step = int(ids[-1]), int(episodes[-1]), int(steps[-1])


class _Tail(threading.local):
    """The last row that this thread wrote."""

    trajectory: int | None = None
    episode = step = 0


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
