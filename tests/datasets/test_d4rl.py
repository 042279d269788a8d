import itertools
import runpy
from importlib.util import find_spec
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import replaystore as rs
from replaystore.testing import DatasetSuite
from replaystore_d4rl import _rows
from replaystore_d4rl._catalogue import CATALOGUE
from replaystore_d4rl._source import D4rl

SAMPLE = "d4rl/maze2d-umaze-v1-sparse.hdf5"


def arrays(marks, *, successors=False, timeouts=True):
    """A row for each mark: "." none, "T" terminal, "O" time-out, "B" both, "J" unmarked reset.

    Every value is the row's number, plus an offset that tells the arrays apart.
    """
    number = np.arange(len(marks), dtype="float32")
    found = {
        "observations": np.stack([number + 1, -number], 1),
        "actions": number[:, None] + 0.25,
        "rewards": number,
        "terminals": np.array([mark in "TB" for mark in marks]),
        "infos/qpos": number[:, None] + 0.5,
    }
    if timeouts:
        found["timeouts"] = np.array([mark in "OB" for mark in marks])
    if successors:
        ends = np.array([mark != "." for mark in marks], "float32")
        found["next_observations"] = np.stack([number + 2 + 1000 * ends, -number - 1], 1)
    return found


def write(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, values in content.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) else {}))
    return path


def load(path, dataset_id=None, **options):
    return rs.load_dataset("d4rl", dataset_id, path=path, **options)


def drawn(data, count):
    """The file's rows as marks again, with "-" for those that are gone."""
    rows, marks = data[:]["next"], ["-"] * count
    columns = (rows[key][:, 0].tolist() for key in ("reward", "terminated", "truncated"))
    for number, terminated, truncated in zip(*columns, strict=True):
        marks[int(number)] = ".TOB"[terminated + 2 * truncated]
    return "".join(marks)


class TestWithSuccessors(DatasetSuite):
    @pytest.fixture
    def dataset(self, tmp_path):
        content = arrays("..T..O.JT..", successors=True)
        return {"type": "d4rl", "path": write(tmp_path / "a.hdf5", content)}


class TestWithoutSuccessors(DatasetSuite):
    @pytest.fixture
    def dataset(self, tmp_path, monkeypatch):
        monkeypatch.setattr(_rows, "BLOCK_BYTES", 100)
        return {"type": "d4rl", "path": write(tmp_path / "a.hdf5", arrays("..T..OO.TT..."))}


def test_the_sample_row_by_row(samples):
    data = load(samples / SAMPLE)
    rows = data[:]
    with h5py.File(samples / SAMPLE) as file:
        ends = file["terminals"][:-1]
        assert_array_equal(rows["observation"], file["observations"][:-1])
        assert_array_equal(rows["action"], file["actions"][:-1])
        assert_array_equal(rows["info", "goal"], file["infos/goal"][:-1])
        assert_array_equal(rows["next", "reward"][:, 0], file["rewards"][:-1])
        assert_array_equal(rows["next", "observation"], file["observations"][1:] * ~ends[:, None])
    assert_array_equal(rows["next", "terminated"][:, 0], ends)
    assert_array_equal(rows["next", "valid"][:, 0], ~ends)
    assert rows["next", "truncated"].nonzero().tolist() == [[9998, 0]]
    assert (ends.sum(), rows["next", "reward"].sum(), len(data.episodes())) == (136, 815, 137)
    assert not rows["done"].any()
    assert len(load(samples / SAMPLE, terminate_on_end=True)) == 10_000


@pytest.mark.parametrize(
    ("marks", "layout", "options", "expected"),
    [
        ("..T..O.BO...", {}, {}, "..T.O-.B-.O-"),
        ("..T..O.BO...", {}, {"terminate_on_end": True}, "..T..O.BO..O"),
        ("..T..O.J.O..", {"successors": True}, {}, "..T..O.O.O.O"),
        ("..T..O.J.O..", {"successors": True}, {"terminate_on_end": False}, "..T.O-O-O-O-"),
        ("..TT.TO...O.T", {}, {}, "..TT.T-..O-.T"),
        ("..TT.TO...O.T", {}, {"terminals": "first"}, "..T----..O-.T"),
        ("..TT.TO...O.T", {}, {"terminals": "ignore"}, ".....O-..O-O-"),
        ("..T...T", {"timeouts": False}, {"terminals": "truncate"}, ".O-..O-"),
        (".T......T..T", {"timeouts": False}, {"max_episode_steps": 3}, ".T.O-.O-T..T"),
        (
            ".TT..T.T",
            {"timeouts": False},
            {"max_episode_steps": 4, "terminals": "first"},
            ".T--.T--",
        ),
    ],
)
def test_where_episodes_end(tmp_path, marks, layout, options, expected):
    path = write(tmp_path / "a.hdf5", arrays(marks, **layout))
    assert drawn(load(path, **options), len(marks)) == expected


@pytest.mark.parametrize(("successors", "keep"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("block_bytes", [1, 150])
def test_rows_match_a_plain_loop_wherever_blocks_end(
    tmp_path, monkeypatch, successors, keep, block_bytes
):
    monkeypatch.setattr(_rows, "BLOCK_BYTES", block_bytes)
    marks = "".join(np.random.default_rng(0).choice(list("....TOB" + "J" * successors), 70)) + "O"
    raw = arrays(marks, successors=successors)
    path = write(tmp_path / "a.hdf5", raw, chunks=True, compression="gzip")
    with h5py.File(path, "a") as file:
        del file["observations"]
        file.create_dataset("observations", data=raw["observations"], chunks=(7, 1))
    rows = load(path, terminate_on_end=keep)[:]
    kept = [i for i, mark in enumerate(marks) if keep or mark not in "OJ"]
    ends = [marks[i] != "." or i + 1 not in kept for i in kept]
    after = [raw["observations"][i + 1] if marks[i] == "." else [0, 0] for i in kept]
    assert_array_equal(rows["next", "done"][:, 0], ends)
    assert_array_equal(rows["observation"], raw["observations"][kept])
    assert_array_equal(rows["action"], raw["actions"][kept])
    assert_array_equal(rows["info", "qpos"], raw["infos/qpos"][kept])
    assert_array_equal(rows["next", "reward"][:, 0], kept)
    if successors:
        assert_array_equal(rows["next", "observation"], raw["next_observations"][kept])
    else:
        assert_array_equal(rows["next", "observation"], after)
        assert_array_equal(rows["next", "valid"][:, 0], [marks[i] == "." for i in kept])


def test_each_chunk_is_read_once(tmp_path, monkeypatch):
    path = write(tmp_path / "a.hdf5", arrays("." * 50))
    with h5py.File(path, "a") as file:
        file.create_dataset("costs", data=np.ones(50), chunks=(20,))
    reads, read = [], h5py.Dataset.read_direct

    def watched(array, into, source, target):
        reads.extend([(source.start, source.stop)] * (array.name == "/costs"))
        read(array, into, source, target)

    monkeypatch.setattr(h5py.Dataset, "read_direct", watched)
    monkeypatch.setattr(_rows, "BLOCK_BYTES", 250)
    assert load(path)[:]["costs"].sum() == 49
    assert reads == [(0, 20), (20, 40), (40, 50)]


def test_rounding_and_nan_are_not_resets(tmp_path):
    raw = arrays(".....", successors=True)
    raw["next_observations"] = raw["next_observations"].astype("float64") * (1 + 1e-8)
    raw["observations"][2, 0] = raw["next_observations"][1, 0] = np.nan
    assert drawn(load(write(tmp_path / "a.hdf5", raw)), 5) == "....O"


def test_time_outs_that_are_not_done_still_end_episodes(tmp_path):
    path = write(tmp_path / "a.hdf5", arrays("..O..T..O...", successors=True))
    sampler = {"type": "slice", "length": 3}
    data = load(path, use_truncated_as_done=False, sampler=sampler, seed=0)
    assert data[:]["next", "done"].nonzero()[:, 0].tolist() == [5]
    assert [len(episode) for episode in data.episodes()] == [3, 3, 3, 3]
    assert set(data.sample(90)["next", "reward"].reshape(-1, 3)[:, 0].tolist()) == {0, 3, 6, 9}


def test_variants_of_the_layout(tmp_path):
    raw = arrays(".T.O", successors=True)
    qpos = raw.pop("infos/qpos")
    content = raw | {
        "observations": raw["observations"].astype(">f4"),
        "rewards": raw["rewards"][:, None],
        "terminals": raw["terminals"][:, None].astype("float32"),
        "timeouts": raw["timeouts"].astype("float64"),
        "infos": qpos[:, 0],
        "metadata/algorithm": np.bytes_("SAC"),
        "metadata/iteration": 7,
        "metadata/policy/bias": np.ones(4),  # As long as the file, by chance.
        "virtual/0/rewards": np.ones(4),
        "mask": np.ones(4),
        "short": np.ones(3),
    }
    data = load(write(tmp_path / "a.h5", content).parent)
    assert drawn(data, 4) == ".T.O"
    rows, details = data[:], data.storage.metadata.details
    assert_array_equal(rows["observation"], raw["observations"])
    assert_array_equal(rows["info"], qpos[:, 0])
    assert set(rows.keys()) - {"done", "terminated", "truncated", "index"} == {
        *("observation", "action", "info", "next")
    }
    assert details["metadata"] == {"algorithm": "SAC", "iteration": 7}
    assert details["skipped_keys"] == ["mask", "short"]
    assert data.storage.metadata.licence is None


def test_observations_in_a_group(tmp_path):
    raw = arrays("..T.T")
    raw["observations/a/b"] = values = raw.pop("observations")
    rows = load(write(tmp_path / "a.hdf5", raw))[:]
    assert_array_equal(rows["next", "observation", "a", "b"][:2], values[1:3])


def test_every_id_has_the_published_address():
    torchrl = Path(find_spec("torchrl").origin).parent  # Importing it would take seconds.
    published = runpy.run_path(str(torchrl / "data/datasets/d4rl_infos.py"))["D4RL_DATASETS"]
    assert list(rs.list_datasets("d4rl")) == sorted(published)
    home = "http://rail.eecs.berkeley.edu/datasets/offline_rl/"
    assert {name: home + entry.path for name, entry in CATALOGUE.items()} == published


@pytest.mark.parametrize(
    ("folder", "how"), [("hand_dapg", "mirror"), ("", "mirror"), ("", "folder"), ("", "file")]
)
def test_an_id_or_a_published_name_gives_the_step_limit(tmp_path, folder, how):
    raw = arrays("." * 250, timeouts=False)
    path = write(tmp_path / folder / "pen-v0_expert_clipped.hdf5", raw)
    if how == "mirror":
        data = rs.load_dataset("d4rl", "pen-expert-v0", mirror=tmp_path)
    else:
        data = load(tmp_path, "pen-expert-v0") if how == "folder" else load(path)
    assert [len(episode) for episode in data.episodes()] == [99, 99, 49]
    assert data.storage.metadata.licence == "CC-BY-4.0"


def test_a_flat_mirror_on_the_hub(hub, tmp_path):
    write(tmp_path / "hopper_medium-v2.hdf5", arrays(".T..", successors=True))
    data = rs.load_dataset("d4rl", "hopper-medium-v2", mirror=hub.publish("a/D4RL", tmp_path))
    assert drawn(data, 4) == ".T.O"


def test_a_long_run_with_no_known_limit_is_warned_of(tmp_path):
    path = write(tmp_path / "a.hdf5", arrays("." * 1200, timeouts=False))
    with pytest.warns(UserWarning, match="max_episode_steps"):
        load(path)


def test_wrong_ids_paths_and_options(tmp_path):
    with pytest.raises(rs.ConfigError, match="nearest are hopper-medium-v2"):
        rs.load_dataset("d4rl", "hopper_medium-v2", mirror=tmp_path)
    with pytest.raises(rs.DatasetNotFoundError, match=r"hopper_medium-v2\.hdf5"):
        rs.load_dataset("d4rl", "hopper-medium-v2", mirror=tmp_path)
    with pytest.raises(rs.DatasetNotFoundError, match="no HDF5 file"):
        load(tmp_path)
    with pytest.raises(rs.ConfigError, match="dataset_id or a path"):
        D4rl(mirror=tmp_path).shards()
    for name in "ab":
        path = write(tmp_path / f"{name}.hdf5", arrays(".T", timeouts=False))
    with pytest.raises(rs.ConfigError, match="holds 2 HDF5 files"):
        load(tmp_path)
    with pytest.raises(rs.ConfigError, match="needs max_episode_steps"):
        load(path, terminals="first")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"actions": None}, "lacks actions"),
        ({"actions": np.ones((3, 1))}, "actions is float64 of shape"),
        ({"actions": np.array([b"a"] * 4)}, "actions is"),
        ({"rewards": np.ones((4, 2))}, "rewards is"),
        ({"rewards": np.ones(0)}, "no rows"),
        ({"timeouts": np.zeros(5)}, "timeouts is"),
        ({"terminals": np.full(4, np.nan)}, "terminals holds values other"),
        ({"next_observations": np.ones((4, 3))}, "differ in shape"),
        ({"timeouts": np.ones(4)}, "no row has a next observation"),
    ],
)
def test_wrong_arrays(tmp_path, refused, change, cause):
    content = {name: x for name, x in (arrays("....") | change).items() if x is not None}
    refused("d4rl", write(tmp_path / "bad.hdf5", content), f"bad.hdf5.*{cause}")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda raw: raw[:-100], "truncated"),
        (lambda raw: b"PK" + raw[2:], "signature"),
    ],
)
def test_damaged_files(tmp_path, refused, spoil, cause):
    path = write(tmp_path / "bad.hdf5", arrays("...."))
    path.write_bytes(spoil(path.read_bytes()))
    refused("d4rl", path, f"bad.hdf5.*{cause}")
