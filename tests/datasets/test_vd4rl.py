import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import replaystore as rs
from replaystore.testing import DatasetSuite

ID = "main/walker_walk/random/64px"


def episode(seed, rows=6, terminal=False):
    rng = np.random.default_rng(seed)
    at = np.arange(rows)
    return {
        "image": rng.integers(256, size=(rows, 8, 6, 3), dtype=np.uint8),
        "action": rng.random((rows, 2), np.float32) * (at > 0)[:, None],
        "reward": rng.random(rows, np.float32) * (at > 0),
        "discount": np.where(terminal & (at == rows - 1), 0.0, 1.0),
        "is_first": at == 0,
        "is_last": at == rows - 1,
        "is_terminal": terminal & (at == rows - 1),
    }


def flat(episodes):
    joined = {key: np.concatenate([e[key] for e in episodes]) for key in episodes[0]}
    return {key: joined[key] for key in ("action", "reward", "discount")} | {
        "observation": joined["image"].transpose(0, 3, 1, 2),
        "step_type": 1.0 - joined["is_first"] + joined["is_last"],
    }


def write_hdf5(path, columns, rows=slice(None)):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, column in columns.items():
            file.create_dataset(key, data=column[rows], compression="gzip")
    return path


def write_npz(folder, episodes):
    folder.mkdir(parents=True, exist_ok=True)
    for number, columns in enumerate(episodes):
        np.savez_compressed(folder / f"2022010{number}T000000-abc-501.npz", **columns)
    return folder


def part(columns, rows):
    return {key: column[rows] for key, column in columns.items()}


def assert_rows(data, episodes):
    found = data.episodes()
    assert len(found) == len(episodes)
    for rows, raw in zip(found, episodes, strict=True):
        assert_array_equal(rows["pixels"], raw["image"][:-1])
        assert_array_equal(rows["next", "pixels"], raw["image"][1:])
        assert_array_equal(rows["action"], raw["action"][1:])
        assert_array_equal(rows["next", "reward"], raw["reward"][1:, None])
        assert_array_equal(rows["next", "terminated"], raw["discount"][1:, None] == 0)
        assert rows["next", "truncated"][-1] == (raw["discount"][-1] != 0)


class TestNpz(DatasetSuite):
    observation_keys = ("pixels", "state")

    @pytest.fixture
    def dataset(self, tmp_path):
        episodes = [episode(n, terminal=n == 1) | {"height": np.arange(6.0)} for n in range(2)]
        return {"type": "vd4rl", "path": write_npz(tmp_path / "data", episodes)}


class TestHdf5(DatasetSuite):
    observation_keys = ("pixels",)

    @pytest.fixture
    def dataset(self, tmp_path):
        columns = flat([episode(n) for n in range(3)])
        write_hdf5(tmp_path / "data/0.hdf5", columns, slice(8))
        write_hdf5(tmp_path / "data/1.hdf5", columns, slice(8, None))
        return {"type": "vd4rl", "path": tmp_path / "data"}


def test_the_real_episode(samples):
    (path,) = (samples / "vd4rl").glob("*.npz")
    data, raw = rs.load_dataset("vd4rl", path=path), dict(np.load(path))
    rows = data[:]
    assert len(data) == 500
    assert rows["next", "reward"].double().sum().item() == pytest.approx(32.184036, abs=1e-6)
    assert_rows(data, [raw])
    assert set(rows["state"].keys()) == {"orientations", "height", "velocity"}
    for key, column in rows["state"].items():
        assert_array_equal(column, raw[key][:-1])
        assert_array_equal(rows["next", "state", key], raw[key][1:])


def test_both_forms_give_the_same_rows(tmp_path):
    episodes = [episode(0), episode(1, rows=3, terminal=True), episode(2, rows=9)]
    for path in (
        write_npz(tmp_path / "a", episodes),
        write_hdf5(tmp_path / "b.hdf5", flat(episodes)),
    ):
        assert_rows(rs.load_dataset("vd4rl", path=path), episodes)


def test_older_files_end_by_their_discount_and_precisions_may_be_mixed(tmp_path):
    old = {k: v for k, v in episode(0, terminal=True).items() if not k.startswith("is_")}
    old["reward"] = old["reward"].astype(np.float16)
    episodes = [old, episode(1)]
    assert_rows(rs.load_dataset("vd4rl", path=write_npz(tmp_path, episodes)), episodes)


def test_a_spare_row_of_flags_is_cut(tmp_path):
    whole = episode(0)
    ragged = {k: v if k.startswith("is_") else v[:-1] for k, v in whole.items()}
    data = rs.load_dataset("vd4rl", path=write_npz(tmp_path, [ragged]))
    assert_rows(data, [part(whole, slice(-1))])


@pytest.mark.parametrize("name", ["{}.hdf5", "shard_{}_reward_7.hdf5"])
def test_episodes_span_files(tmp_path, name):
    episodes = [episode(n) for n in range(5)]
    cuts = [0, 7, 9, 11, 18, 23, 30]  # One episode lies in four files, and numbers pass 9.
    for number, start in enumerate(cuts[:-1]):
        rows = slice(start, cuts[number + 1])
        write_hdf5(tmp_path / name.format(number + 7), flat(episodes), rows)
    assert_rows(rs.load_dataset("vd4rl", path=tmp_path), episodes)


@pytest.mark.parametrize(
    ("names", "resume"),
    [
        (["0.hdf5", "2.hdf5"], 3),
        (["a/0.hdf5", "b/1.hdf5"], 3),
        (["0.hdf5", "1.hdf5"], 2),  # Joined, it would be longer than the other episodes.
        (["shard_1_reward_5.hdf5", "shard_2_reward_5.hdf5", "shard_2_reward_9.hdf5"], 3),
    ],
)
def test_strangers_are_not_joined(tmp_path, names, resume):
    pieces = [episode(0), part(episode(1), slice(3)), part(episode(2), slice(resume, None))]
    extra = [episode(3) for _ in names[2:]]
    for name, held in zip(names, [pieces[:2], pieces[2:], extra], strict=False):
        write_hdf5(tmp_path / name, flat(held))
    assert_rows(rs.load_dataset("vd4rl", path=tmp_path), pieces + extra)


def test_an_image_on_its_own_is_no_step(tmp_path):
    episodes = [episode(n) for n in range(3)]
    path = write_hdf5(tmp_path / "data.hdf5", flat(episodes), slice(5, 13))
    assert_rows(rs.load_dataset("vd4rl", path=path), episodes[1:2])


def test_images_are_changed_at_sampling_from_one_cache(tmp_path, cache):
    raw = episode(0)
    path = write_npz(tmp_path, [raw])
    batch = rs.load_dataset("vd4rl", path=path).sample(4)
    cached = sorted(cache.rglob("*"))
    images = torch.from_numpy(raw["image"]).permute(0, 3, 1, 2) / 255
    assert torch.equal(batch["pixels"], images[batch["index"]])
    assert torch.equal(batch["next", "pixels"], images[batch["index"] + 1])
    for options, dtype, shape in [
        ({"totensor": False}, torch.uint8, (8, 6, 3)),
        ({"image_size": 4}, torch.float32, (3, 4, 4)),
        ({"image_size": [4, 5], "totensor": False}, torch.uint8, (4, 5, 3)),
    ]:
        batch = rs.load_dataset("vd4rl", path=path, **options).sample(2)
        for pixels in (batch["pixels"], batch["next", "pixels"]):
            assert (pixels.dtype, pixels.shape[1:]) == (dtype, shape)
    assert sorted(cache.rglob("*")) == cached


def test_loading_by_id(tmp_path, hub):
    episodes = [episode(n) for n in range(7)]
    write_npz(tmp_path / "vd4rl" / ID, episodes)
    write_hdf5(tmp_path / "vd4rl" / ID.replace("64", "84") / "data.hdf5", flat(episodes[:2]))
    hub.publish("conglu/vd4rl", tmp_path)
    assert ID in rs.list_datasets("vd4rl")
    assert_rows(rs.load_dataset("vd4rl", ID), episodes)
    assert_rows(rs.load_dataset("vd4rl", ID.replace("64", "84")), episodes[:2])
    with pytest.raises(rs.ConfigError, match=ID):
        rs.load_dataset("vd4rl", "main/walker_walk/randon/64px")
    with pytest.raises(rs.DatasetNotFoundError, match="cheetah_run"):
        rs.load_dataset("vd4rl", "main/cheetah_run/random/64px")


def test_a_folder_needs_files_of_one_kind(tmp_path):
    with pytest.raises(rs.DatasetNotFoundError, match=r"no \.npz or \.hdf5"):
        rs.load_dataset("vd4rl", path=tmp_path)
    write_hdf5(write_npz(tmp_path, [episode(0)]) / "data.hdf5", flat([episode(0)]))
    with pytest.raises(rs.ConfigError, match="both"):
        rs.load_dataset("vd4rl", path=tmp_path)


@pytest.mark.parametrize("form", ["npz", "hdf5"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda raw: raw[: len(raw) // 2], "not a zip file|truncated"),
        (lambda raw: b"plain text", "not a zip file|signature"),
    ],
)
def test_damaged_files(tmp_path, refused, form, spoil, cause):
    write_hdf5(write_npz(tmp_path, [episode(0)]) / "data.hdf5", flat([episode(0)]))
    (path,) = tmp_path.glob(f"*.{form}")
    path.write_bytes(spoil(path.read_bytes()))
    assert path.name in refused("vd4rl", path, cause)


@pytest.mark.parametrize(
    ("form", "change", "cause"),
    [
        ("npz", {"action": None}, "lacks.*action"),
        ("npz", {"discount": None, "is_terminal": None}, "lacks.*discount"),
        ("npz", {"reward": np.zeros(5)}, "differ in length"),
        ("npz", {"image": np.zeros((6, 3, 8, 8), np.uint8)}, "not uint8 RGB"),
        ("npz", {"is_first": np.ones(6, bool)}, "more than one episode"),
        ("npz", {"notes": np.array([{}] * 6)}, "allow_pickle"),
        ("hdf5", {"step_type": None}, "lacks.*step_type"),
        ("hdf5", {"step_type": np.full(6, 0.5)}, "other than 0, 1 and 2"),
        ("hdf5", {"action": np.zeros((7, 2))}, "differ in length"),
        ("hdf5", {"discount": np.zeros(6)}, "after a terminal"),
    ],
)
def test_wrong_contents(tmp_path, refused, form, change, cause):
    columns = (episode(0) if form == "npz" else flat([episode(0)])) | change
    columns = {key: column for key, column in columns.items() if column is not None}
    write_npz(tmp_path, [columns]) if form == "npz" else write_hdf5(tmp_path / "a.hdf5", columns)
    (path,) = tmp_path.glob(f"*.{form}")
    assert path.name in refused("vd4rl", path, cause)
