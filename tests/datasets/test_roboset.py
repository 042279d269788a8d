import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replaystore as rs
from replaystore.testing import DatasetSuite
from replaystore_roboset import _trials

ID = "FK1-v4(expert)/FK1_MicroOpenRandom_v2d-v4"
CAMERA = "rgb:left_cam:4x6:2d"


def trial(seed, rows=6, done=()):
    rng = np.random.default_rng(seed)
    actions = rng.random((rows, 2))
    actions[-1] = np.nan
    return {
        "observations": rng.random((rows, 3)),
        "actions": actions,
        "rewards": rng.random(rows),
        "done": np.isin(np.arange(rows), done),
        "time": np.arange(rows) * 0.08,
        "env_infos/obs_dict/qp": rng.random((rows, 2)),
        "env_infos/state/act": np.full(rows, np.nan, np.float16),
        f"env_infos/visual_dict/{CAMERA}": rng.integers(256, size=(rows, 4, 6, 3), dtype=np.uint8),
    }


def write(path, trials):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, columns in trials.items():
            for key, column in columns.items():
                if column is not None:
                    file[f"{name}/{key}"] = column
    return path


def assert_rows(rows, trials):
    def joined(key, part):
        return np.concatenate([columns[key][part] for columns in trials])

    now, following = slice(-1), slice(1, None)
    assert_array_equal(rows["action"], joined("actions", now))
    assert_array_equal(rows["next", "reward"][:, 0], joined("rewards", following))
    assert_array_equal(rows["next", "terminated"][:, 0], joined("done", following))
    last = np.concatenate([np.arange(len(t["done"]) - 1, 0, -1) == 1 for t in trials])
    assert_array_equal(rows["next", "truncated"][:, 0], last & ~joined("done", following))
    for key in trials[0].keys() - {"actions", "rewards", "done"}:
        name = key.replace("observations", "observation").replace("env_infos", "info").split("/")
        if np.isnan(trials[0][key]).all():
            assert rows.get(tuple(name), None) is None
        else:
            assert_array_equal(rows[*name], joined(key, now))
            assert_array_equal(rows["next", *name], joined(key, following))


class TestConformance(DatasetSuite):
    observation_keys = ("observation", "info", "time")

    @pytest.fixture
    def dataset(self, tmp_path):
        write(tmp_path / "data/a.h5", {"Trial0": trial(0), "Trial1": trial(1, done=[5])})
        write(tmp_path / "data/b.h5", {"Trial0": trial(2, done=[2])})
        return {"type": "roboset", "path": tmp_path / "data"}


def test_the_real_trace(samples):
    data = rs.load_dataset("roboset", path=samples / "roboset")
    rows = data[:]
    assert [len(episode) for episode in data.episodes()] == [50] * 10
    assert rows["next", "reward"].sum().item() == pytest.approx(-416.285769, abs=1e-6)
    assert not any(column.isnan().any() for column in rows.values(True, True))
    with h5py.File(next((samples / "roboset").glob("*.h5"))) as file:
        names = []
        file["Trial0"].visit(names.append)
        names = [name for name in names if isinstance(file["Trial0"][name], h5py.Dataset)]
        assert_rows(rows, [{k: file[f"Trial{n}/{k}"][()] for k in names} for n in range(10)])


def test_files_and_trials_are_taken_by_number(tmp_path):
    trials = [trial(n, rows=3 + n) for n in range(5)]
    write(tmp_path / "run2.h5", {"Trial2": trials[0], "Trial10": trials[1]})
    write(
        tmp_path / "run10.h5",
        dict(zip(["Trial2-2", "Trial2-10", "Trial3-0"], trials[2:], strict=True)),
    )
    assert_rows(rs.load_dataset("roboset", path=tmp_path)[:], trials)


@pytest.mark.parametrize("batch_bytes", [1, 300, 1 << 20])
def test_terminal_states_end_episodes_however_a_trial_is_read(tmp_path, monkeypatch, batch_bytes):
    monkeypatch.setattr(_trials, "_BATCH_BYTES", batch_bytes)
    trials = [trial(0, done=[5]), trial(1, rows=9, done=[0, 3]), trial(2, rows=1), trial(3)]
    path = write(tmp_path / "a.h5", {f"Trial{n}": columns for n, columns in enumerate(trials)})
    data = rs.load_dataset("roboset", path=path)
    assert_rows(data[:], trials)
    assert [len(episode) for episode in data.episodes()] == [5, 3, 5, 5]


def test_a_last_action_with_no_outcome_is_no_step(tmp_path):
    columns = trial(0) | {"actions": np.arange(12.0).reshape(6, 2)}
    data = rs.load_dataset("roboset", path=write(tmp_path / "a.h5", {"Trial0": columns}))
    assert_rows(data[:], [columns])


def test_absent_columns_are_left_out_and_unknown_ones_kept(tmp_path):
    columns = trial(0) | {
        "observations": np.zeros((6, 0)),
        "rewards": np.full(6, np.nan, np.float16),
        "index": np.arange(6),
        "env_infos/task": [b"open"] * 6,
        "env_infos/sensor": np.array([np.nan, 1, 2, 3, 4, 5], np.float16),
    }
    rows = rs.load_dataset("roboset", path=write(tmp_path / "a.h5", {"Trial0": columns}))[:]
    assert rows.get("observation", None) is None
    assert rows.get(("next", "reward"), None) is None
    assert rows["next", "extra", "index"].tolist() == [1, 2, 3, 4, 5]
    assert list(rows["info", "task"]) == ["open"] * 5
    assert_array_equal(rows["info", "sensor"], columns["env_infos/sensor"][:-1])


def test_loading_by_id(tmp_path, hub):
    write(tmp_path / ID / "seed(1)/a trace.h5", {"Trial0": trial(0)})
    write(tmp_path / ID / "seed(2)/a trace.h5", {"Trial0": trial(1)})
    write(tmp_path / f"{ID}-other/a.h5", {"Trial0": trial(2)})
    (tmp_path / ID / "video.mp4").write_bytes(b"not data")
    hub.publish("jdvakil/RoboSet_Sim", tmp_path)
    assert len(rs.list_datasets("roboset")) == 20
    assert_rows(rs.load_dataset("roboset", ID)[:], [trial(0), trial(1)])
    with pytest.raises(rs.ConfigError, match="FK1_MicroOpenRandom_v2d-v4"):
        rs.load_dataset("roboset", "FK1-v4(expert)/FK1_MicroOpen")
    with pytest.raises(rs.DatasetNotFoundError, match="door_v2d"):
        rs.load_dataset("roboset", "DAPG(human)/door_v2d-v1")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"actions": None}, "lacks 'actions'"),
        ({"actions": np.full((6, 2), np.nan)}, "before the last row is NaN"),
        ({"rewards": np.zeros(5)}, r"'rewards': \(5,\)"),
        ({"actions": None, "data/qp_arm": np.zeros((6, 7))}, "real robots"),
        (dict.fromkeys(trial(0).keys() - {"actions", "time"}), "lacks both"),
    ],
)
def test_wrong_contents(tmp_path, refused, change, cause):
    path = write(tmp_path / "bad.h5", {"Trial0": trial(0), "Trial1": trial(1) | change})
    refused("roboset", path, f"bad.h5.*{cause}")


@pytest.mark.parametrize(("trials", "cause"), [({}, "no trials"), ({"": trial(0)}, "no RoboHive")])
def test_other_hdf5_files(tmp_path, refused, trials, cause):
    refused("roboset", write(tmp_path / "bad.h5", trials), f"bad.h5.*{cause}")


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (None, "truncated"),
        (b"PK\3\4", "signature"),
    ],
)
def test_damaged_files(tmp_path, refused, raw, cause):
    path = write(tmp_path / "bad.h5", {"Trial0": trial(0)})
    path.write_bytes(raw or path.read_bytes()[:-100])
    refused("roboset", path, f"bad.h5.*{cause}")
