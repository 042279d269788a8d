"""Values of varying size: an append-only file, and an index of where each slot's values are."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import replaystore as rs
from replaystore_memmap import _files as files

_SLACK_BYTES = 1 << 20
_INT64 = np.dtype(np.int64)


class Heap:
    """`index[slot, field]` is an offset and a size. `number` tells successive heaps apart."""

    def __init__(
        self, folder: Path, number: int, fields: Mapping[str, rs.Field], capacity: int
    ) -> None:
        self._folder, self._number, self._fields = folder, number, dict(fields)
        self._positions = {name: position for position, name in enumerate(fields)}
        self._path = folder / f"heap-{number}.values"
        self.index = files.map_array(
            folder / f"heap-{number}.index", _INT64, (capacity, len(fields), 2)
        )
        self._file = files.open_existing(self._path)
        self._next_review = 0

    @staticmethod
    def create(folder: Path, number: int, fields: int, capacity: int) -> None:
        files.create(folder / f"heap-{number}.index", 16 * fields * capacity)
        files.create(folder / f"heap-{number}.values", 0)

    @staticmethod
    def remove_others(folder: Path, number: int | None) -> None:
        for path in folder.glob("heap-*"):
            if path.stem != f"heap-{number}":
                path.unlink()

    def check(self, length: int) -> None:
        if length and self.index[:length].sum(axis=2).max() > self._size():
            raise rs.CorruptionError(f"{self._path} is shorter than the rows that it should hold.")

    def read(self, name: str, slots: NDArray[Any]) -> NDArray[Any]:
        descriptor, decode = self._file.fileno(), self._fields[name].decode
        places = self.index[slots, self._positions[name]].tolist()
        try:
            return np.fromiter((decode(os.pread(descriptor, n, at)) for at, n in places), object)
        except ValueError as error:
            raise rs.CorruptionError(f"{self._path} is damaged: {error}") from error

    def write(self, slots: NDArray[Any], columns: rs.Columns) -> None:
        for name, field in self._fields.items():
            blobs = [field.encode(value) for value in columns[name]]
            sizes, start = np.array([len(blob) for blob in blobs]), self._size()
            files.write_at(self._file.fileno(), b"".join(blobs), start)
            offsets = start + np.cumsum(sizes) - sizes
            self.index[slots, self._positions[name]] = np.stack([offsets, sizes], axis=1)

    def mostly_garbage(self, length: int) -> bool:
        """Whether compacting would halve the file. It sums the index only as the file grows."""
        size, slack = self._size(), _SLACK_BYTES + self.index.nbytes
        if size < self._next_review:
            return False
        live = int(self.index[:length, :, 1].sum())
        self._next_review = size + live // 2 + slack
        return size > 2 * live + slack

    def write_successor(self, length: int) -> None:
        """Copy the live values into the heap with the next number."""
        number, capacity = self._number + 1, len(self.index)
        self.create(self._folder, number, len(self._fields), capacity)
        successor = Heap(self._folder, number, self._fields, capacity)
        with successor._path.open("ab") as values:
            for first in range(0, length, 4096):
                rows = slice(first, min(first + 4096, length))
                places = self.index[rows].reshape(-1, 2).copy()
                start = values.tell()
                values.writelines(os.pread(self._file.fileno(), n, at) for at, n in places.tolist())
                places[:, 0] = start + np.cumsum(places[:, 1]) - places[:, 1]
                successor.index[rows] = places.reshape(-1, len(self._fields), 2)

    def _size(self) -> int:
        return os.lseek(self._file.fileno(), 0, os.SEEK_END)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
