import os
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from walks import STEPS, Walks, actions, assert_true, png, write_walks

import replaystore as rs
from replaystore_datasets import Resize, ToFloatImages, make_episode


@pytest.fixture
def load(tmp_path):
    folder = write_walks(tmp_path / "walks")
    return lambda source="walks", **options: rs.load_dataset(source, path=folder, **options)


@pytest.fixture
def stream(load):
    usual = {"window": 4, "batch_size": 3, "shuffle_shards": False, "seed": 0}
    return lambda **options: load(streaming=True, **usual | options)


def only(*episodes):
    return lambda rows: rows if rows["action"][0] // 100 in episodes else rows[:0]


class Constant:
    def __init__(self, action):
        self.action = action

    def shards(self):
        return [rs.Shard(name="all", files={})]

    def episodes(self, shard, paths):
        yield make_episode({"observation": np.zeros(2)}, {"action": np.array([self.action])})


def test_sources_that_differ_in_attributes_have_their_own_caches(tmp_path):
    class Shifted(Walks):
        def __init__(self, by, **options):
            super().__init__(**options)
            self.by = by

        def episodes(self, shard, paths):
            for rows in super().episodes(shard, paths):
                yield rows | {"action": rows["action"] + self.by}

    folder = write_walks(tmp_path / "walks")
    for make in (Constant, lambda n: Shifted(n, path=folder)):
        one, two, again = (rs.load_dataset(make(n)) for n in (1, 2, 1))
        assert actions(one[:1]) + actions(two[:1]) == [1, 2]
        assert again.storage.folder == one.storage.folder
    with pytest.raises(rs.ConfigError, match="cache_key"):
        rs.load_dataset(Constant(threading.Lock()))


def test_a_changed_default_converts_again(tmp_path):
    folder = write_walks(tmp_path / "walks")
    for default in (1.0, 2.0):

        class Edited(Walks):
            class Options(Walks.Options):
                scale: float = default

        assert rs.load_dataset(Edited(path=folder))[0]["next", "reward"] == default


def test_a_pass_with_arguments_of_its_own_is_not_reused(load):
    class Shift(rs.Component):
        def __init__(self, by):
            super().__init__()
            self.by = by

        def __call__(self, rows):
            return rows.set("action", rows["action"] + self.by)

    assert [load(preprocess=Shift(n))[0]["action"] for n in (1, 2)] == [1, 2]


def test_a_pass_may_drop_the_first_episode_and_unseen_images(load):
    def mark(rows):
        return rows.set("long", rows["action"]) if len(rows) > 6 else rows[:0]

    mark.reads_images = False
    rows = load(extras=True, preprocess=mark)[:]
    assert_true(rows)
    assert rows["long"].tolist() == [n for n in STEPS if n // 100 in (4, 6, 8)]
    with pytest.raises(rs.ConfigError, match="returned None"):
        load(preprocess=lambda rows: rows if len(rows) > 6 else None)
    with pytest.raises(rs.ConfigError, match="kept no rows"):
        load(preprocess=only())


def test_statistics_leave_out_blanks_without_the_root_key(load):
    key = ("next", "observation")
    whole, part = (load(final=False, keys=keys).storage.statistics(key) for keys in (None, [key]))
    assert torch.equal(whole.mean, part.mean)


def test_bad_choices_of_episodes_are_named(load, stream):
    with pytest.raises(rs.ConfigError, match="needs a stop"):
        load(episodes=slice(2, None))
    with pytest.raises(rs.ConfigError, match="episode 99"):
        stream(counted=True, episodes=[1, 99])


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts Linux's descriptors")
def test_closing_frees_the_files(load, stream, cache):
    def held():
        links = (os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
        return sum(link.startswith(str(cache)) for link in links)

    for make in (load, stream):
        with make(extras=True) as data:
            data.sample(2)
            assert held()
        assert (held(), data.storage.metadata.source) == (0, "walks")


def test_a_stream_passes_over_windows_of_short_episodes(stream):
    batches = islice(stream(sampler={"type": "slice", "length": 8}), 30)
    assert {n // 100 for batch in batches for n in actions(batch)} == {6, 8}
    with pytest.raises(rs.ConfigError, match="10 consecutive steps"):
        stream(sampler={"type": "slice", "length": 10}).sample()


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_stream_passes_over_windows_that_a_pass_empties(stream, prefetch):
    options = {"sampler": "without_replacement", "prefetch": prefetch}
    data = stream(preprocess=only(4, 8), **options)
    for _ in range(2):
        seen = sorted(n for batch in data for n in actions(batch))
        assert seen == [n for n in STEPS if n // 100 in (4, 8)]
    assert len(list(islice(stream(preprocess=only(4), prefetch=prefetch), 10))) == 10
    with pytest.raises(rs.ConfigError, match="last window"):
        list(stream(preprocess=only(4), **options))


def test_a_stream_does_not_resume_without_its_function(stream, tmp_path):
    stream(preprocess=only(0, 8), sampler="without_replacement").save(tmp_path / "run")
    with pytest.raises(rs.ConfigError, match="preprocess"):
        rs.load(tmp_path / "run")
    resumed = rs.load(tmp_path / "run", storage={"preprocess": only(0, 8)})
    assert sum(map(len, resumed)) == 12


def test_images_of_different_sizes_resize_to_one():
    class Sizes(Constant):
        def episodes(self, shard, paths):
            yield {"pixels": [png(np.full((n, n + 1, 3), 51, np.uint8)) for n in (4, 6)]}

    steps = [ToFloatImages(), Resize(2)]
    data = rs.load_dataset(Sizes(0), transform=steps, sampler="without_replacement")
    assert torch.allclose(data.sample(2)["pixels"], torch.full((2, 3, 2, 2), 0.2))
