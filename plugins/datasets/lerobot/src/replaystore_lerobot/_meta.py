"""Reads the files under `meta/`."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

import pyarrow.parquet as pq
import pydantic

from replaystore_datasets import Place, reading

_Model = TypeVar("_Model", bound=pydantic.BaseModel)
_Count = Annotated[int, pydantic.Field(ge=0)]
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")


class Feature(pydantic.BaseModel):
    dtype: str
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def is_camera(self) -> bool:
        return self.dtype in ("image", "video")

    @property
    def video(self) -> dict[str, Any]:
        """What is said of the video, wherever it is and with or without the prefix."""
        facts = (self.video_info or {}) | (self.info or {})
        return {key.removeprefix("video."): value for key, value in facts.items()}


class Info(pydantic.BaseModel):
    codebase_version: str
    fps: float = pydantic.Field(gt=0)
    robot_type: Any = None
    total_episodes: _Count = 0
    chunks_size: int = pydantic.Field(default=1000, gt=0)
    splits: Any = None
    data_path: str
    video_path: str | None = None
    features: dict[str, Feature]

    @property
    def shares_files(self) -> bool:
        """From v3, a file holds many episodes."""
        return self.codebase_version.removeprefix("v").startswith("3")


class Episode(pydantic.BaseModel, extra="allow"):
    episode_index: _Count
    length: _Count


class _Task(pydantic.BaseModel):
    task_index: int
    task: str


def read_info(place: Place) -> Info:
    with reading(place):
        document = json.loads(place.read())
        version = document["codebase_version"]
        if not re.fullmatch(r"v?[23]\.\d+", str(version)):
            raise ValueError(f"it is of the format {version!r}, and only v2 and v3 are read")
        return _valid(Info, document)


def read_episodes(info: Info, places: list[Place]) -> list[Episode]:
    found: dict[int, Episode] = {}
    for place in places:
        with reading(place):
            for episode in _rows(Episode, place.read(), parquet=info.shares_files):
                if found.setdefault(episode.episode_index, episode) != episode:
                    raise ValueError(f"it describes episode {episode.episode_index} in two ways")
    with reading(places[-1]):
        if len(found) < max(info.total_episodes, 1):
            raise ValueError(
                f"{len(found)} episodes are listed, but info.json counts {info.total_episodes}"
            )
    return [found[index] for index in sorted(found)]


def read_tasks(raw: bytes, parquet: bool) -> dict[int, str]:
    found: dict[int, str] = {}
    for row in _rows(_Task, raw, parquet):
        if found.setdefault(row.task_index, row.task) != row.task:
            raise ValueError(f"it gives two texts for task {row.task_index}")
    return found


def read_licence(card: Place) -> str | None:
    header = re.match(r"---\s(.*?)\n---", card.read().decode("utf-8-sig", "replace"), re.DOTALL)
    match = header and re.search(r"^license:\s*(?:- )?['\"]?([\w.+-]+)", header[1], re.MULTILINE)
    return match[1] if match else None


def fill(template: str, values: Mapping[str, Any]) -> str:
    """A path. Unlike `str.format`, this lets a stranger's template reach nothing but `values`."""
    unknown = {match[1] for match in _PLACEHOLDER.finditer(template)} - values.keys()
    if unknown or set("{}") & set(_PLACEHOLDER.sub("", template)):
        raise ValueError(f"the path {template!r:.200} has an unknown placeholder")
    return _PLACEHOLDER.sub(lambda match: format(values[match[1]], match[2] or ""), template)


def _rows(model: type[_Model], raw: bytes, parquet: bool) -> Iterator[_Model]:
    if parquet:
        file = pq.ParquetFile(io.BytesIO(raw))
        # The statistics are most of the file, and each episode's tasks are also in its rows.
        names = [n for n in file.schema_arrow.names if not n.startswith(("stats/", "tasks"))]
        for row in file.read(names).to_pylist():
            if "__index_level_0__" in row and model is _Task:  # Where pandas puts its index.
                row.setdefault("task", row["__index_level_0__"])
            yield _valid(model, row)
        return
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)), 1):
        if line.strip():
            try:
                yield _valid(model, json.loads(line))
            except ValueError as error:
                raise ValueError(f"on line {number}, {getattr(error, 'msg', error)}") from None


def _valid(model: type[_Model], document: Any) -> _Model:
    try:
        return model.model_validate(document)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'/'.join(map(str, first['loc']))!r}: {first['msg']}") from None
