"""Hooks that the suites put around the component under test."""

from collections.abc import Callable, Iterator

import numpy as np

from replaystore._data.chunks import take
from replaystore._data.dtypes import Columns, object_column


class Splitting:
    """Cuts chunks into pieces, as a save of many megabytes would arrive."""

    def __init__(self, rows: int) -> None:
        self._rows = rows

    def save(self, chunks: Iterator[Columns]) -> Iterator[Columns]:
        for chunk in chunks:
            for start in range(0, len(chunk["@slot"]), self._rows):
                yield take(chunk, slice(start, start + self._rows))

    def load(self, chunks: Iterator[Columns]) -> Iterator[Columns]:
        return chunks


class Watching:
    """Shows each chunk to a function on its way to the checkpoint."""

    def __init__(self, watch: Callable[[Columns], object] = len) -> None:
        self._watch = watch

    def save(self, chunks: Iterator[Columns]) -> Iterator[Columns]:
        for chunk in chunks:
            self._watch(chunk)
            yield chunk

    def load(self, chunks: Iterator[Columns]) -> Iterator[Columns]:
        return chunks


class Reshaping:
    """Makes chunks that differ in their columns, and columns that differ in their lengths.

    It can be undone only if each chunk comes back whole, alone and in its turn.
    """

    def save(self, chunks: Iterator[Columns]) -> Iterator[Columns]:
        for number, chunk in enumerate(chunks):
            rest = dict(chunk)
            yield {
                "observation@flat": rest.pop("observation").reshape(-1),
                "@varies": np.zeros((number, number + 1), np.int8 if number % 2 else np.float64),
                f"@only{number}": object_column([{"number": number}]),
            }
            yield rest | {"@nothing": object_column([])}

    def load(self, chunks: Iterator[Columns]) -> Iterator[Columns]:
        for number, head in enumerate(chunks):
            rest = dict(next(chunks))
            varies = head["@varies"]
            found = (len(head), varies.shape, varies.dtype.kind, head[f"@only{number}"].tolist())
            expected = (3, (number, number + 1), "fi"[number % 2], [{"number": number}])
            if found != expected or len(rest.pop("@nothing")):
                raise AssertionError(f"chunk {2 * number} came back changed: {found}")
            yield rest | {"observation": head["observation@flat"].reshape(len(rest["@slot"]), -1)}
