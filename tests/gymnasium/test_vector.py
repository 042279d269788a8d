"""Recording vector environments, in every autoreset mode."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

import replaystore as rs
from replaystore_gymnasium import record

NEXT, SAME, DISABLED = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
LENGTHS = (3, 5, 7)
every_mode = pytest.mark.parametrize("mode", [NEXT, SAME, DISABLED], ids=lambda mode: mode.name)
every_kind = pytest.mark.parametrize("kind", ["sync", "async", "piped"])


def play(envs, observations, steps, mode):
    """Act as a function of the observation, then scribble on everything that was returned."""
    for _ in range(steps):
        actions = (observations @ [100, 10, 1]).astype(int)
        observations[:] = -1
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        if mode is DISABLED and (done := terminated | truncated).any():
            observations, _ = envs.reset(options={"reset_mask": done})
        rewards[:], terminated[:], truncated[:] = -1, True, True
    return observations


def checked_episodes(buffer):
    """Check every row against Counter's rules. Return each environment's episode lengths."""
    found = {length: [] for length in LENGTHS}
    for rows in buffer.episodes():
        length, episode, _ = rows["observation"][0].int().tolist()
        times, after = range(len(rows)), rows["next"]
        assert rows["observation"].tolist() == [[length, episode, t] for t in times]
        assert after["observation"].tolist() == [[length, episode, t + 1] for t in times]
        assert rows["action"].tolist() == [100 * length + 10 * episode + t for t in times]
        rewards = torch.tensor([[t + 1.1 if t else 1.0] for t in times])
        torch.testing.assert_close(after["reward"], rewards, rtol=0, atol=0)
        ends = torch.tensor([[t + 1 == length] for t in times])
        assert torch.equal(after["done"], ends)
        assert torch.equal(after["truncated"], ends & (length == 5))
        assert torch.equal(after["terminated"], ends & (length != 5))
        assert not (rows["done"] | rows["terminated"] | rows["truncated"]).any()
        found[length].append(len(rows))
    return found


@every_mode
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_episodes_of_3_5_and_7_steps(mode, kind, counter, vectorize, make_buffer):
    envs = record(vectorize(map(counter, LENGTHS), kind, mode), buffer := make_buffer(3))
    play(envs, envs.reset()[0], 24, mode)
    if mode is NEXT:  # Each reset takes up a step.
        assert checked_episodes(buffer) == {3: [3] * 6, 5: [5] * 4, 7: [7] * 3}
    else:
        assert checked_episodes(buffer) == {3: [3] * 8, 5: [5] * 4 + [4], 7: [7] * 3 + [3]}


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("sync", NEXT), ("sync", SAME), ("sync", DISABLED), ("async", NEXT), ("piped", DISABLED)],
)
def test_environments_that_reuse_their_arrays(kind, mode, counter, vectorize, make_buffer):
    members = [counter(length, reuse=True) for length in LENGTHS]
    envs = record(vectorize(members, kind, mode, copy=False), buffer := make_buffer(3))
    play(envs, envs.reset()[0], 7, mode)
    assert [episodes[0] for episodes in checked_episodes(buffer).values()] == [3, 5, 7]
    if kind == "sync":
        assert envs.unwrapped.envs == members


def test_a_final_observation_lost_in_a_worker_is_reported(counter, vectorize, make_buffer):
    envs = record(vectorize([counter(3, reuse=True)], "async", SAME), make_buffer(1))
    observations = play(envs, envs.reset()[0], 2, SAME)
    with pytest.warns(UserWarning, match="reuses its observation arrays") as caught:
        play(envs, observations, 7, SAME)
    assert [warning.filename for warning in caught] == [__file__]


@every_mode
@pytest.mark.parametrize("kind", ["sync", "piped"])
def test_partial_and_full_resets_in_mid_episode(mode, kind, counter, vectorize, make_buffer):
    envs = record(vectorize(map(counter, LENGTHS), kind, mode), buffer := make_buffer(3))
    play(envs, envs.reset()[0], 1, mode)
    play(envs, envs.reset(options={"reset_mask": np.array([False, True, False])})[0], 1, mode)
    play(envs, envs.reset()[0], 3, mode)
    assert checked_episodes(buffer) == {3: [2, 3], 5: [1, 1, 3], 7: [2, 3]}


@every_kind
@pytest.mark.parametrize("mask", [None, [True, False, False], [False, True, False]])
def test_a_reset_while_an_autoreset_is_pending(kind, mask, counter, vectorize, make_buffer):
    members = [counter(length) for length in LENGTHS]
    envs = record(vectorize(members, kind, NEXT), buffer := make_buffer(3))
    play(envs, envs.reset()[0], 3, NEXT)
    play(envs, envs.reset(options=mask and {"reset_mask": np.array(mask)})[0], 3, NEXT)
    cancelled = kind != "piped" and (mask is None or mask[0])
    assert checked_episodes(buffer)[3] == [3, 3 if cancelled else 2]


def test_a_step_in_which_every_environment_resets_adds_nothing(counter, vectorize, make_buffer):
    envs = record(vectorize([counter(3), counter(3)], "sync", NEXT), buffer := make_buffer(2))
    play(envs, envs.reset()[0], 8, NEXT)
    assert checked_episodes(buffer)[3] == [3] * 4


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_step_outside_an_episode_is_refused(kind, counter, vectorize, make_buffer):
    envs = record(vectorize(map(counter, LENGTHS), kind, DISABLED), buffer := make_buffer(3))
    with pytest.raises(ResetNeeded, match=r"\[0, 1, 2\]"):
        envs.step([0, 0, 0])
    envs.reset()
    for _ in range(3):
        envs.step([0, 0, 0])
    with pytest.raises(ResetNeeded, match=r"\[0\]"):
        envs.step([0, 0, 0])
    assert len(buffer) == 9


@every_mode
def test_infos_as_a_list(mode, counter, vectorize, make_buffer):
    inner = DictInfoToList(vectorize(map(counter, LENGTHS), "sync", mode))
    envs = record(inner, buffer := make_buffer(3))
    play(envs, envs.reset()[0], 7, mode)
    assert [episodes[0] for episodes in checked_episodes(buffer).values()] == [3, 5, 7]


def test_a_missing_final_observation_is_an_error(counter, vectorize, make_buffer):
    class NoInfos(VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    envs = record(NoInfos(vectorize([counter(3)], "sync", SAME)), buffer := make_buffer(1))
    with pytest.raises(rs.SchemaError, match="final_obs"):
        play(envs, envs.reset()[0], 3, SAME)
    assert checked_episodes(buffer)[3] == [2]


def test_native_cartpole_which_ignores_the_reset_mask(make_buffer):
    inner = gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point")
    envs = record(inner, buffer := make_buffer(4))
    envs.reset(seed=0)
    total = 0
    for step in range(100):
        total += envs.step(np.ones(4, int))[1].sum()
        if step == 44:
            envs.reset(options={"reset_mask": np.array([True, False, False, False])})
    assert len(buffer) == total
    for rows in buffer.episodes():
        before, after = rows["observation"], rows["next", "observation"]
        assert before[0].abs().max() <= 0.05
        assert torch.equal(before[1:], after[:-1])
        torch.testing.assert_close(after[:, 0], before[:, 0] + 0.02 * before[:, 1])


@pytest.mark.parametrize("num_envs", [None, 2])
def test_the_buffer_must_count_the_environments(num_envs, counter, vectorize, make_buffer):
    with pytest.raises(rs.ConfigError, match="Create the buffer with num_envs=3"):
        record(vectorize(map(counter, LENGTHS), "sync", NEXT), make_buffer(num_envs))


def test_an_unknown_autoreset_mode_is_not_guessed(make_buffer):
    envs = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    envs.metadata = {}
    with pytest.raises(rs.ConfigError, match="autoreset_mode"):
        record(envs, make_buffer(2))
