"""Joins a shard's table, videos and tasks into TED rows."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from replaystore_datasets import make_episode, nest_keys, reading
from replaystore_lerobot._keys import BOOKKEEPING
from replaystore_lerobot._tables import Table, convert
from replaystore_lerobot._video import Video

_PIECE_BYTES = 32 << 20


class ShardReader:
    def __init__(
        self, details: Any, paths: Mapping[str, Path], tasks: Mapping[int, str], options: Any
    ) -> None:
        self._details, self._paths, self._tasks, self._options = details, paths, tasks, options
        self._features = details["features"]
        self._videos: dict[str, Video] = {}
        size = options.image_size
        self._size = (size, size) if isinstance(size, int) else size

    def pieces(self) -> Iterator[dict[str, Any]]:
        with ExitStack() as stack, reading(self._paths["table"]):
            for name, feature in self._features.items():
                if feature["dtype"] == "video":
                    with reading(path := self._paths[f"video/{name}"]):
                        video = Video(path, feature["video"], self._size)
                    self._videos[name] = stack.enter_context(closing(video))
            columns = [name for name in self._features if name not in self._videos]
            columns += ["episode_index", "frame_index", "task_index", "timestamp"]
            table = stack.enter_context(closing(Table(self._paths["table"], columns)))
            row_bytes = table.row_bytes + sum(v.frame_bytes for v in self._videos.values())
            if self._size:  # The table's images are then decoded too.
                images = sum(feature["dtype"] == "image" for feature in self._features.values())
                row_bytes += images * math.prod(self._size) * 4
            step = max(1, _PIECE_BYTES // row_bytes)
            for episode, first in self._locate(table):
                end = first + episode["length"]
                for start in range(first, end, step):
                    stop = min(start + step, end)
                    # One row more, where there is one, for the last next observation.
                    yield self._piece(episode, table.rows(start, min(stop + 1, end)), stop - start)

    def _locate(self, table: Table) -> Iterator[tuple[Any, int]]:
        """Each episode's first row. The metadata's offsets count through all files, not this."""
        owners, frames = table.whole("episode_index"), table.whole("frame_index")
        indices, firsts, counts = np.unique(owners, return_index=True, return_counts=True)
        spans = dict(zip(indices.tolist(), zip(firsts, counts, strict=True), strict=True))
        for episode in self._details["episodes"]:
            index, length = episode["index"], episode["length"]
            if self._details["shared"]:
                first, count = spans.get(index, (0, 0))
            elif len(spans) > 1:
                raise ValueError(f"it should hold one episode, but holds {len(spans)}")
            else:  # Merging renames the files of v2, and often leaves the column as it was.
                first, count = 0, len(owners)
            if count != length:
                raise ValueError(
                    f"it has {count} rows of episode {index}, but the metadata says {length}"
                )
            rows = slice(first, first + count)
            if (owners[rows] != owners[first]).any() or (np.diff(frames[rows]) <= 0).any():
                raise ValueError(f"the rows of episode {index} are out of order")
            yield episode, int(first)

    def _piece(self, episode: Any, rows: Any, count: int) -> dict[str, Any]:
        columns = {}
        for name, feature in self._features.items():
            if name in self._videos:
                column = self._frames(name, episode, rows)
            else:
                column = convert(rows, name, feature["dtype"], self._size)
            if name in BOOKKEEPING:
                column = np.reshape(column, len(rows))
            elif isinstance(column, np.ndarray) and column.ndim == 1:
                column = column[:, None]
            columns[feature["key"]] = column
        numbers = convert(rows, "task_index", "int64").reshape(len(rows)).tolist()
        if unknown := set(numbers) - self._tasks.keys():
            raise ValueError(f"its task {min(unknown)} is not in {self._paths['tasks']}")
        columns["task"] = [self._tasks[number] for number in numbers]

        tree = nest_keys(
            {
                key: column if key.partition("/")[0] == "observation" else column[:count]
                for key, column in columns.items()
            }
        )
        last = len(rows) == count
        terminated = last and self._terminated(columns)
        states, outcomes = {"observation": tree.pop("observation")}, tree.pop("next", None)
        return make_episode(
            states,
            tree,
            outcomes,
            terminated=terminated,
            truncated=last and not terminated,
            mark_valid=True,
        )

    def _frames(self, name: str, episode: Any, rows: Any) -> Any:
        stamps = convert(rows, "timestamp", "float32").reshape(len(rows))
        start, latest = episode["clips"].get(name, (0.0, np.inf))
        times = start + stamps.astype(np.float64)
        with reading(f"episode {episode['index']} in {self._paths[f'video/{name}']}"):
            if (strays := times[~((times <= latest) & (stamps >= 0))]).size:
                raise ValueError(f"a row's time, {strays[0]:.4f} s, is outside the episode's clip")
            # Half an hour in, float32 itself is coarser than the default tolerance.
            return self._videos[name].read(times, self._options.tolerance + np.spacing(stamps))

    def _terminated(self, columns: Mapping[str, Any]) -> bool:
        def flag(key: str) -> bool:
            return key in columns and bool(np.any(columns[key][-1]))

        if self._options.terminated is not None:
            return bool(self._options.terminated)
        if "next/source_terminated" in columns:
            return flag("next/source_terminated")
        # `next.done` alone says nothing: recorders also set it on a time-out.
        told = "next/source_truncated" in columns and not flag("next/source_truncated")
        return flag("is_terminal") or flag("next/success") or (told and flag("next/source_done"))
