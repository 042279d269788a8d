from itertools import islice

import pytest
from walks import EPISODES, STEPS, actions, assert_true

import replaystore as rs


@pytest.fixture
def stream(load_walks):
    usual = {"window": 4, "batch_size": 3, "shuffle_shards": False, "seed": 0}
    return lambda **options: load_walks(streaming=True, **usual | options)


def only(*episodes):
    return lambda rows: rows if rows["action"][0] // 100 in episodes else rows[:0]


def test_reward_to_go_makes_a_cached_dataset(load_walks):
    data = load_walks(extras=True, preprocess={"type": "reward_to_go", "gamma": 0.5})
    expected = [2 - 0.5**left for length in EPISODES for left in reversed(range(length))]
    assert data[:]["reward_to_go"].flatten().tolist() == expected
    assert_true(data[:])
    assert data.storage._steps.images == {"camera", "next/camera"}
    again = load_walks(extras=True, preprocess=[{"type": "reward_to_go", "gamma": 0.5}])
    assert again.storage.folder == data.storage.folder
    assert load_walks(preprocess="reward_to_go")[0]["reward_to_go"] == 4
    assert load_walks(preprocess="reward_to_go", scale=2)[0]["reward_to_go"] == 8
    assert "reward_to_go" not in load_walks(extras=True)[:]


def test_a_function_runs_every_time_and_may_drop_episodes(load_walks, tmp_path):
    def longer_than(least):
        return lambda episode: episode if len(episode) > least else episode[:0]

    first, second = (load_walks(preprocess=longer_than(least)) for least in (7, 8))
    first.save(tmp_path / "run")
    assert [len(rs.load(tmp_path / "run")), len(second)] == [17, 9]
    with pytest.raises(rs.SchemaError, match="last row is not done"):
        load_walks(preprocess=lambda episode: episode[:-1])


def test_a_pass_with_arguments_of_its_own_is_not_reused(load_walks):
    class Shift(rs.Component):
        def __init__(self, by):
            super().__init__()
            self.by = by

        def __call__(self, rows):
            return rows.set("action", rows["action"] + self.by)

    assert [load_walks(preprocess=Shift(n))[0]["action"] for n in (1, 2)] == [1, 2]


def test_a_pass_may_drop_the_first_episode_and_unseen_images(load_walks):
    def mark(rows):
        return rows.set("long", rows["action"]) if len(rows) > 6 else rows[:0]

    mark.reads_images = False
    rows = load_walks(extras=True, preprocess=mark)[:]
    assert_true(rows)
    assert rows["long"].tolist() == [n for n in STEPS if n // 100 in (4, 6, 8)]
    with pytest.raises(rs.ConfigError, match="returned None"):
        load_walks(preprocess=lambda rows: rows if len(rows) > 6 else None)
    with pytest.raises(rs.ConfigError, match="kept no rows"):
        load_walks(preprocess=only())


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
