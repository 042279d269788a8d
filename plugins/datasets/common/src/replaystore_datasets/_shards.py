"""Reads a source's shards, keeping the chosen episodes."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import replaystore as rs
from replaystore_datasets._converting import Batch, Converter
from replaystore_datasets._reading import check_file, reading
from replaystore_datasets._urls import without_secrets


class Choice:
    """All episodes, the first so many, or those with certain numbers."""

    def __init__(self, episodes: int | Sequence[int] | None) -> None:
        self._numbers = None
        self.stop = episodes if isinstance(episodes, int) else None
        if isinstance(episodes, Sequence):
            self._numbers = np.unique(episodes)
            self.stop = int(self._numbers[-1]) + 1

    def includes(self, numbers: Any) -> Any:
        return numbers < self.stop if self._numbers is None else np.isin(numbers, self._numbers)

    def needs(self, shard: rs.Shard, first: int) -> bool:
        if self.stop is None or shard.episodes is None:
            return self.stop is None or first < self.stop
        return bool(self.includes(np.arange(first, first + shard.episodes)).any())

    def check_total(self, total: int) -> None:
        if self._numbers is not None and total <= self._numbers[-1]:
            raise rs.ConfigError(
                f"episodes= names episode {self._numbers[-1]}, but the dataset has {total}, "
                "counted from 0."
            )


class ShardReader:
    """`number` is that of the episode which the next row belongs to."""

    def __init__(self, source: rs.Dataset, converter: Converter, choice: Choice) -> None:
        self._source, self._converter, self._choice = source, converter, choice
        self.number = 0

    def batches(self, shard: rs.Shard, paths: Mapping[str, Path]) -> Iterator[Batch]:
        for path in paths.values():
            check_file(path)
        name, first, ended = _name(shard), self.number, True
        with reading(name):
            for rows in self._source.episodes(shard, paths):
                try:
                    batch = self._converter(rows)
                except rs.SchemaError as error:
                    raise rs.SchemaError(f"In {name}: {error}") from error
                if not len(ends := batch.ends):
                    continue
                ended, stop = bool(ends[-1]), self._choice.stop
                if stop is not None:
                    batch = batch.take(self._choice.includes(self.number + ends.cumsum() - ends))
                self.number += int(np.count_nonzero(ends))
                if len(batch.ends):
                    yield batch
                if stop is not None and self.number >= stop:
                    return
        if not ended:
            raise rs.CorruptionError(f"{name} stops in an episode: its last row is not done.")
        if shard.episodes not in (None, found := self.number - first):
            raise rs.CorruptionError(f"{name} has {found} episodes, not {shard.episodes}.")


def _name(shard: rs.Shard) -> str:
    urls = [without_secrets(file.url) for file in shard.files.values()]
    return ", ".join(urls[:6] + ["..."] * (len(urls) > 6)) or shard.name
