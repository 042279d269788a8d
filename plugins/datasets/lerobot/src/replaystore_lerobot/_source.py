"""LeRobot datasets of the formats v2.0, v2.1 and v3."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import pydantic

import replaystore as rs
from replaystore_datasets import Place, Source, reading

_HUB = "hf://datasets"
_INFO = "meta/info.json"
_REVISIONS = ("v3.0", "v2.1", "v2.0", "main")
_IDS = (
    "lerobot/aloha_sim_insertion_human",
    "lerobot/aloha_sim_insertion_scripted",
    "lerobot/aloha_sim_transfer_cube_human",
    "lerobot/aloha_sim_transfer_cube_scripted",
    "lerobot/pusht",
    "lerobot/pusht_image",
    "lerobot/xarm_lift_medium",
    "lerobot/xarm_push_medium",
)
_Side = Annotated[int, pydantic.Field(gt=0, strict=True)]
_Name = Annotated[str, pydantic.Field(pattern=r"^[^./]+([./][^./]+)*$")]


class LeRobot(Source):
    """Any LeRobot dataset on the Hub, by its `owner/name[@revision]`, or in a folder.

    PyArrow and PyAV are imported on use, since opening a cached dataset needs neither.
    """

    class Options(Source.Options):
        video: bool = True
        cameras: tuple[str, ...] | None = None
        image_size: _Side | tuple[_Side, _Side] | None = None
        tolerance: float = pydantic.Field(default=1e-4, ge=0, allow_inf_nan=False)
        rename: dict[str, _Name | None] = pydantic.Field(default_factory=dict)
        terminated: bool | None = None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._overrides: dict[str, Any] = {}
        self._tasks: tuple[bytes, dict[int, str]] | None = None

    def dataset_ids(self) -> Sequence[str]:
        return _IDS

    def schema(self) -> Mapping[Any, Any]:
        return self._overrides

    def shards(self) -> Sequence[rs.Shard]:
        from replaystore_lerobot._keys import choose_keys
        from replaystore_lerobot._layout import Layout
        from replaystore_lerobot._meta import read_info, read_licence

        options = self.options
        root, revision = (self.given, None) if self.given else self._by_id()
        info = read_info(root / _INFO)
        keys = choose_keys(info.features, options.rename, options.cameras, options.video)
        layout = Layout(root, info, keys)
        shards = layout.shards()
        if layout.missing:
            lack = (
                f"The tables of {len(layout.missing)} of {len(layout.episodes)} episodes are "
                f"missing, starting with {next(iter(layout.missing.values()))}."
            )
            if not self.given or not shards:
                raise rs.DatasetNotFoundError(lack)
            warnings.warn(f"{lack} Loading the rest.", stacklevel=2)
        self.licence = read_licence(root / "README.md") if "README.md" in layout.files else None
        self.details = info.model_dump(include={"codebase_version", "fps", "robot_type", "splits"})
        self.details |= {
            "revision": revision,
            "missing_episodes": len(layout.missing),
            "names": {
                key: _unwrapped(feature.names)
                for name, key in keys.items()
                if (feature := info.features[name]).names and not feature.is_camera
            },
        }
        return shards

    def episodes(self, shard: rs.Shard, paths: Mapping[str, Path]) -> Iterator[Any]:
        from replaystore_lerobot._meta import read_tasks
        from replaystore_lerobot._rows import ShardReader
        from replaystore_lerobot._tables import is_json

        with reading(paths["tasks"]):
            raw = paths["tasks"].read_bytes()
            if self._tasks is None or self._tasks[0] != raw:  # It may have 50,000 lines.
                self._tasks = raw, read_tasks(raw, parquet=shard.details["shared"])
        free = [f["key"] for f in shard.details["features"].values() if is_json(f["dtype"])]
        free += [f"next/{key}" for key in free if key.partition("/")[0] == "observation"]
        self._overrides = {key: {"dtype": "json"} for key in free}
        yield from ShardReader(shard.details, paths, self._tasks[1], self.options).pieces()

    def _by_id(self) -> tuple[Place, str | None]:
        name, _, asked = self.dataset_id.partition("@")
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            raise self.unknown_id("An id is owner/name, or owner/name@revision.")
        hub = self.home(_HUB)
        # A mirror that is a folder has no tags to choose from.
        usual: Sequence[str | None] = _REVISIONS if hub.url == _HUB else [None]
        for revision in [asked] if asked else usual:
            root = hub / (f"{name}@{quote(revision, safe='%')}" if revision else name)
            try:
                (root / _INFO).file()
            except rs.DatasetNotFoundError as error:
                cause = str(error)
            else:
                return root, revision
        raise rs.DatasetNotFoundError(str(self.unknown_id(cause)))


def _unwrapped(names: Any) -> Any:
    """The names of a vector's entries, which also come as [[...]] and as {"motors": [...]}."""
    inner = list(names.values()) if isinstance(names, dict) else names
    wrapped = isinstance(inner, list) and len(inner) == 1 and isinstance(inner[0], list)
    return inner[0] if wrapped else names
