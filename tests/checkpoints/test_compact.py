import numpy as np
import pytest
import torch
from support import RAGGED, assert_whole, ids, make_buffer, steps, steps_numbered, varied
from tensordict import TensorDict

import replaystore as rs


def walk(envs, length, ahead=1):
    """Rows whose next observation is the one `ahead` steps later, in episodes of 100."""
    states = torch.randn(envs, length + ahead, 64)
    done = (torch.arange(length) % 100 == 99).expand(envs, -1).unsqueeze(-1)
    after = {"observation": states[:, ahead:], "done": done}
    return TensorDict(observation=states[:, :length], next=after, batch_size=[envs, length])


def share_of_plain(buffer, folder, checkpointer):
    buffer.save(folder / "plain")
    buffer.save(folder / "compact", checkpointer)
    assert (rs.load(folder / "compact")[:] == buffer[:]).all()
    return rs.inspect(folder / "compact").size / rs.inspect(folder / "plain").size


@pytest.mark.parametrize("checkpointer", ["flat", "nested"])
@pytest.mark.parametrize("case", ["plain", "wrapped", "n-step", "environments", "undeclared"])
def test_an_observation_is_stored_once(tmp_path, checkpointer, case):
    rows = walk(
        4 if case in ("environments", "undeclared") else 1, 550, 3 if case == "n-step" else 1
    )
    buffer = make_buffer(
        420 if case == "wrapped" else 5000, num_envs=4 if case == "environments" else None
    )
    buffer.extend(rows if buffer.num_envs else rows.permute(1, 0).reshape(-1))
    assert share_of_plain(buffer, tmp_path, checkpointer) < 0.55


def test_the_keys_are_configurable(tmp_path):
    rows = walk(1, 300)[0].rename_key_("next", "after")
    buffer = make_buffer(300)
    buffer.extend(rows)
    keys = {"type": "nested", "done_key": ("after", "done")}
    assert share_of_plain(buffer, tmp_path, keys) < 0.55
    assert [len(episode) for episode in rs.load_episodes(tmp_path / "compact")] == [100] * 3
    assert share_of_plain(buffer, tmp_path, keys | {"reward_key": "after.observation"}) > 0.99


def test_text_is_shared_too(tmp_path):
    pages = [f"{number:.>500}" for number in range(101)]
    buffer = make_buffer(100)
    buffer.extend({"page": pages[:-1], "next": {"page": pages[1:]}})
    buffer.save(tmp_path, "flat")
    assert rs.inspect(tmp_path).size < 55_000
    assert rs.load(tmp_path)[:] == buffer[:]


class Differences:
    """Depends on the order of rows and on where chunks begin."""

    def save(self, chunks):
        for chunk in chunks:
            bits = chunk["observation"].view(np.int32)
            yield chunk | {"observation": np.diff(bits, axis=0, prepend=np.int32(0))}

    def load(self, chunks):
        for chunk in chunks:
            bits = np.cumsum(chunk["observation"], axis=0, dtype=np.int32)
            yield chunk | {"observation": bits.view(np.float32)}


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("checkpointer", ["native", "flat", "nested"])
@pytest.mark.parametrize("first", [None, "flat", "nested"])
def test_user_hooks_chain_before_and_after(tmp_path, first, checkpointer):
    hooks = [first, Differences()] if first else [Differences()]
    buffer = make_buffer(250, num_envs=3, hooks=hooks)
    buffer.extend(steps_numbered(torch.arange(3)[:, None] * 1001 + torch.arange(100)))
    buffer.save(tmp_path, checkpointer)
    loaded = rs.load(tmp_path, hooks=hooks)[:]
    assert ids(loaded) == ids(buffer[:])
    assert_whole(loaded)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("episode", [7, 90, 10_000])
def test_saved_episodes_are_the_buffers(tmp_path, episode):
    buffer = make_buffer(800, num_envs=3)
    buffer.extend(steps_numbered(torch.arange(3)[:, None] * 1001 + torch.arange(300), episode))
    buffer[400] = steps(episode - 1, episode, episode)[0]
    buffer.save(tmp_path, "nested")
    saved = rs.load_episodes(tmp_path)
    assert [ids(rows) for rows in saved] == [ids(rows) for rows in buffer.episodes()]
    assert_whole(saved[-1], episode)
    assert len(saved[1:3]) == 2


@pytest.mark.usefixtures("small_chunks")
def test_one_episode_is_read_without_the_rest(tmp_path):
    buffer = make_buffer(400, schema=RAGGED)
    buffer.extend(varied(0, 400))
    buffer.save(tmp_path, "nested")
    first, *others, _index = sorted(tmp_path.rglob("*.chunk"))
    assert len(others) > 10
    for path in others:
        path.unlink()
    saved = rs.load_episodes(tmp_path)
    assert (len(saved), ids(saved[0])) == (80, [0, 1, 2, 3, 4])
    assert_whole(saved[0])
    with pytest.raises(rs.CorruptionError, match="missing"):
        saved[40]
    assert first.exists()


def test_other_formats_have_no_episode_index(tmp_path):
    make_buffer().save(tmp_path / "plain")
    make_buffer().save(tmp_path / "empty", "nested")
    assert list(rs.load_episodes(tmp_path / "empty")) == []
    with pytest.raises(rs.ConfigError, match="checkpointer='nested'"):
        rs.load_episodes(tmp_path / "plain")
