import shutil

import pytest
import torch
from walks import STEPS, actions, assert_true, write_walks

import replaystore as rs


@pytest.fixture
def folder(tmp_path):
    return write_walks(tmp_path / "walks")


@pytest.mark.parametrize("checkpointer", ["native", "flat", "memmap", "h5"])
def test_a_checkpoint_holds_the_position_and_no_rows(folder, tmp_path, checkpointer):
    options = {"path": folder, "extras": True, "sampler": "without_replacement", "batch_size": 4}
    data = rs.load_dataset("walks", root=tmp_path / "own", **options)
    for _ in range(2):
        data.sample()
        data.save(tmp_path / "run", checkpointer)
    rs.convert(tmp_path / "run", tmp_path / "copy")
    summary = rs.verify(tmp_path / "run")
    assert (summary.length, summary.size < 45 * 1200) == (45, True)
    reopened = rs.load_dataset("walks", **options)
    reopened.load(tmp_path / "run")
    shutil.rmtree(folder)
    expected = [actions(batch) for batch in data]
    for resumed in (reopened, rs.load(tmp_path / "run"), rs.load(tmp_path / "copy")):
        assert [actions(batch) for batch in resumed] == expected


def test_a_checkpoint_makes_its_cache_again_or_is_refused(folder, tmp_path, cache):
    data = rs.load_dataset("walks", path=folder, preprocess="reward_to_go", sampler="prioritized")
    data.update_priority([3], [7.0])
    data.save(tmp_path / "run")
    for other in (rs.load_dataset("walks", path=folder), rs.ReplayBuffer("list")):
        with pytest.raises(rs.ConfigError, match="refers to"):
            other.load(tmp_path / "run")
    shutil.rmtree(cache)
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(rs.DatasetNotFoundError, match="walks"):
        rs.load(tmp_path / "run")
    resumed = rs.load(tmp_path / "run", storage={"path": moved})
    assert torch.equal(resumed.priorities(), data.priorities())
    shutil.rmtree(cache)
    (moved / "3.npz").unlink()
    with pytest.raises(rs.ConfigError, match="other rows"):
        rs.load(tmp_path / "run", storage={"path": moved})


def test_a_remote_dataset_opens_offline_and_its_url_is_not_recorded(hub, folder, tmp_path, cache):
    hub.publish("walkers/short", folder)
    with pytest.raises(rs.DatasetNotFoundError, match="download is false"):
        rs.load_dataset("walks", "short", download=False)
    options = {"mirror": hub.url, "storage_options": {"token": "hf_secret"}}
    rs.load_dataset("walks", "short", **options).save(tmp_path / "run")
    hub.log.clear()
    assert actions(rs.load_dataset("walks", "short", **options)[:]) == STEPS
    assert actions(rs.load(tmp_path / "run")[:]) == STEPS
    assert hub.log == []
    manifest = (tmp_path / "run" / "manifest.json").read_text()
    assert ("hf_secret" in manifest, hub.url in manifest) == (False, False)
    shutil.rmtree(cache)
    with pytest.raises(rs.DatasetNotFoundError, match="URL is not recorded"):
        rs.load(tmp_path / "run")


@pytest.mark.parametrize("kind", ["dataset", "dataset_stream"])
def test_a_dataset_is_an_ensembles_member(folder, tmp_path, kind):
    members = {
        "offline": {"type": kind, "source": "walks", "path": str(folder)},
        "online": {"type": "tensor", "capacity": 10},
    }
    storage = {"type": "ensemble", "members": members, "shares": [1, 1]}
    mixed = rs.from_config({"storage": storage, "batch_size": 8})
    mixed.extend(rs.load_dataset("walks", path=folder)[:4])
    mixed.save(tmp_path / "run")
    resumed = rs.load(tmp_path / "run")
    for _ in range(15):
        assert_true(batch := mixed.sample())
        assert batch["member"].tolist() == [0] * 4 + [1] * 4
        assert actions(resumed.sample()) == actions(batch)
