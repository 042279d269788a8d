"""The dataset pipeline, and what a source needs to join it.

Names are imported on first use, because this module is also the plugin's entry point.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import replaystore as rs

if TYPE_CHECKING:
    from replaystore_datasets._archives import load_pickle, tar_members
    from replaystore_datasets._csv import match_column, open_csv
    from replaystore_datasets._episodes import make_episode, nest_keys
    from replaystore_datasets._hdf5 import hdf5_arrays
    from replaystore_datasets._images import EncodedImage
    from replaystore_datasets._places import Place
    from replaystore_datasets._reading import reading
    from replaystore_datasets._source import Source
    from replaystore_datasets._text import open_text
    from replaystore_datasets._transforms import Resize, ToFloatImages

__all__ = [
    "EncodedImage",
    "Place",
    "Resize",
    "Source",
    "ToFloatImages",
    "hdf5_arrays",
    "load_pickle",
    "make_episode",
    "match_column",
    "nest_keys",
    "open_csv",
    "open_text",
    "reading",
    "tar_members",
]

_HOMES = {
    "_archives": ["load_pickle", "tar_members"],
    "_csv": ["match_column", "open_csv"],
    "_episodes": ["make_episode", "nest_keys"],
    "_hdf5": ["hdf5_arrays"],
    "_images": ["EncodedImage"],
    "_places": ["Place"],
    "_reading": ["reading"],
    "_source": ["Source"],
    "_text": ["open_text"],
    "_transforms": ["Resize", "ToFloatImages"],
}
_ENTRIES = [
    ("storage", "dataset", "_storage:DatasetStorage", "An offline dataset, converted and cached"),
    (
        "storage",
        "dataset_stream",
        "_stream:StreamStorage",
        "An offline dataset, a window at a time",
    ),
    ("preprocessor", "reward_to_go", "_preprocessing:RewardToGo", "Adds the discounted return"),
    ("command", "datasets", "_command:datasets", "List, describe and download offline datasets"),
]


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    return [rs.Entry(kind, name, f"{__name__}.{to}", about) for kind, name, to, about in _ENTRIES]


if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
