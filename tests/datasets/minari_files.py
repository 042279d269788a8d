"""Writes small datasets with Minari's own writer."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

FORMATS = ["hdf5", "arrow", "parquet"]
each_format = pytest.mark.parametrize("form", FORMATS)
VECTOR, CHOICE = spaces.Box(-1, 1, (3,)), spaces.Discrete(4)


def draw(space, count):
    if isinstance(space, spaces.Dict):
        return {key: draw(inner, count) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(draw(inner, count) for inner in space)
    values = [space.sample() for _ in range(count)]
    return values if isinstance(space, spaces.Text) else np.stack(values)


def write(folder, form="hdf5", seen=VECTOR, done=CHOICE, lengths=(3, 2), change=None, **options):
    """Write with Minari. Episodes are truncated, terminated and unflagged in turn."""
    seen.seed(0), done.seed(0)
    episodes = []
    for number, count in enumerate(lengths):
        last = np.arange(count) == count - 1
        episode = {
            "observations": draw(seen, count + 1),
            "actions": draw(done, count),
            "rewards": np.arange(count) + number / 4,
            "terminations": last & (number % 3 == 1),
            "truncations": last & (number % 3 == 0),
        }
        episodes.append(episode | (change(number, count) if change else {}))
    folder.mkdir(parents=True, exist_ok=True)
    storage = MinariStorage.new(folder / "data", seen, done, data_format=form, **options)
    storage.update_episodes([EpisodeBuffer(**episode) for episode in episodes])
    return episodes


def edit_metadata(folder, **changes):
    path = folder / "data/metadata.json"
    edited = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in edited.items() if value is not None}))
