"""Works out which files hold each episode, and groups the episodes into shards."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import replaystore as rs
from replaystore_datasets import Place, reading
from replaystore_lerobot._meta import Episode, Info, fill, read_episodes


class Layout:
    """`keys` has the features to load. `missing` lists the tables that `shards` did not find."""

    def __init__(self, root: Place, info: Info, keys: Mapping[str, str]) -> None:
        self._root, self._info, self._keys = root, info, keys
        self._videos = [name for name in keys if info.features[name].dtype == "video"]
        self.files = root.files()
        self.missing: dict[int, str] = {}
        if info.shares_files:
            lists = [n for n in self.files if n.startswith("meta/episodes/") and _is_table(n)]
            if not lists:
                raise rs.DatasetNotFoundError(f"There are no tables in {root / 'meta/episodes'}.")
        else:
            lists = ["meta/episodes.jsonl"]
        self.episodes = read_episodes(info, [root / name for name in lists])

    def shards(self) -> list[rs.Shard]:
        info = self._info
        tasks = self._file("meta/tasks.parquet" if info.shares_files else "meta/tasks.jsonl")
        with reading(f"the metadata in {self._root / 'meta'}"):
            located = [(self._paths(e), e) for e in self.episodes if e.length]
            clips = self._clips(located)
        features = {
            name: {"key": key, "dtype": info.features[name].dtype}
            | ({"video": info.features[name].video} if name in self._videos else {})
            for name, key in self._keys.items()
        }
        shards = []
        for paths, group in groupby(located, key=lambda pair: pair[0]):
            episodes = [episode for _, episode in group]
            if paths["table"] not in self.files:
                table = str(self._root / paths["table"])
                self.missing |= {episode.episode_index: table for episode in episodes}
                continue
            files = {role: self._file(path) for role, path in paths.items()} | {"tasks": tasks}
            listed = [
                {"index": e.episode_index, "length": e.length, "clips": clips[e.episode_index]}
                for e in episodes
            ]
            details = {"shared": info.shares_files, "features": features, "episodes": listed}
            name = f"episode_{episodes[0].episode_index:06d}"
            shards.append(rs.Shard(name=name, files=files, episodes=len(listed), details=details))
        return shards

    def _paths(self, episode: Episode) -> dict[str, str]:
        paths = {"table": self._path(self._info.data_path, episode, "data")}
        for name in self._videos:
            if self._info.video_path is None:
                raise ValueError(f"{name!r} is a video, but info.json has no video_path")
            path = self._path(self._info.video_path, episode, f"videos/{name}", video_key=name)
            singular = path.replace("videos/", "video/", 1)  # As some datasets were uploaded.
            found = singular if path not in self.files and singular in self.files else path
            paths[f"video/{name}"] = found
        return paths

    def _path(self, template: str, episode: Episode, prefix: str, **values: Any) -> str:
        index = episode.episode_index
        chunk, file = index // self._info.chunks_size, index
        if self._info.shares_files:
            chunk, file = (int(_get(episode, f"{prefix}/{n}_index")) for n in ("chunk", "file"))
        values |= {"episode_index": index, "episode_chunk": chunk}
        return fill(template, values | {"chunk_index": chunk, "file_index": file})

    def _clips(self, located: list[tuple[dict[str, str], Episode]]) -> dict[int, dict[str, Any]]:
        """For each episode and video, its first frame's time and the latest that is its own."""
        clips: dict[int, dict[str, Any]] = {episode.episode_index: {} for _, episode in located}
        fps = self._info.fps
        for name in self._videos if self._info.shares_files else ():
            spans = [
                (episode.episode_index, paths[f"video/{name}"], *_span(episode, name))
                for paths, episode in located
            ]
            starts = {(path, round(start * fps)) for _, path, start, _ in spans}
            for index, path, start, stop in spans:
                # Some writers give the last frame's time as the end. That frame is this
                # episode's, unless another episode starts with it.
                slack = -0.5 if (path, round(stop * fps)) in starts and stop > start else 0.5
                clips[index][name] = [start, stop + slack / fps]
        return clips

    def _file(self, path: str) -> rs.DatasetFile:
        place = self._root / path
        if path in self.files:
            return self.files[path]
        if path.startswith("meta/"):
            raise rs.DatasetNotFoundError(f"There is no file {place}.")
        raise rs.DatasetNotFoundError(
            f"The video {place} is missing. Pass video=False to load the tables alone, or "
            "cameras=[...] to leave that camera out."
        )


def _is_table(path: str) -> bool:
    return path.endswith(".parquet") and not path.rpartition("/")[2].startswith(".")


def _span(episode: Episode, name: str) -> tuple[float, float]:
    start, stop = (_get(episode, f"videos/{name}/{end}_timestamp") for end in ("from", "to"))
    return float(start), float(stop)


def _get(episode: Episode, column: str) -> Any:
    if (value := (episode.model_extra or {}).get(column)) is None:
        raise ValueError(f"episode {episode.episode_index} has no {column!r}")
    return value
