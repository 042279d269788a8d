"""Recording one environment."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.error import ResetNeeded
from gymnasium.wrappers import Autoreset, RecordEpisodeStatistics, TransformReward
from tensordict import TensorDict

import replaystore as rs
from replaystore_gymnasium import record


def lengths(buffer):
    return [len(episode) for episode in buffer.episodes()]


def play(env, steps):
    for _ in range(steps):
        env.step(0)


@pytest.mark.parametrize(
    ("name", "storage"),
    [("CartPole-v1", "tensor"), ("Pendulum-v1", "list"), ("FrozenLake-v1", "memmap")],
)
def test_rows_equal_what_an_unrecorded_twin_does(name, storage, make_buffer):
    buffer = make_buffer(storage=storage)
    env, twin = record(gym.make(name, max_episode_steps=15), buffer), gym.make(name)
    twin = gym.wrappers.TimeLimit(twin, 15)
    twin.action_space.seed(0)
    expected = []
    for seed in range(3):
        env.reset(seed=seed)
        before, done = twin.reset(seed=seed)[0], False
        while not done:
            action = twin.action_space.sample()
            after, reward, terminated, truncated, _ = twin.step(action)
            np.testing.assert_equal(env.step(action)[:4], (after, reward, terminated, truncated))
            done = terminated or truncated
            expected.append(
                (before, action, after, [np.float32(reward)], [terminated], [truncated], [done])
            )
            before = after
    following = ["observation", "reward", "terminated", "truncated", "done"]
    keys = ["observation", "action", *(("next", key) for key in following)]
    for key, column in zip(keys, zip(*expected, strict=True), strict=True):
        np.testing.assert_array_equal(buffer[:][key].numpy(), np.array(column), strict=True)
    assert len(buffer.episodes()) == 3


def test_rows_are_ted_and_an_int_first_reward_is_float32(counter, make_buffer):
    env = record(counter(3), buffer := make_buffer())
    env.reset()
    assert type(env.step(0)[1]) is int
    play(env, 2)
    rows, flags = buffer[:], {"done", "terminated", "truncated"}
    assert type(rows) is TensorDict
    assert set(rows.keys()) == {"observation", "action", "next"} | flags
    assert set(rows["next"].keys()) == {"observation", "reward"} | flags
    expected = torch.tensor([[1.0], [2.1], [3.1]])
    torch.testing.assert_close(rows["next", "reward"], expected, rtol=0, atol=0)
    for flag in flags:
        assert rows[flag].tolist() == [[False]] * 3
        assert (rows["next", flag].dtype, rows["next", flag].shape) == (torch.bool, (3, 1))


def test_arrays_changed_in_place_are_stored_as_they_were(counter, make_buffer):
    class Scribbler(counter):
        def step(self, action):
            action[...] = 999
            return super().step(action)

    env = record(Scribbler(3, reuse=True), buffer := make_buffer())
    observation, _ = env.reset()
    for number in range(3):
        observation[:] = -1
        observation = env.step(np.array(number))[0]
    assert buffer[:]["observation"].tolist() == [[3, 0, 0], [3, 0, 1], [3, 0, 2]]
    assert buffer[:]["next", "observation"].tolist() == [[3, 0, 1], [3, 0, 2], [3, 0, 3]]
    assert buffer[:]["action"].tolist() == [0, 1, 2]


def test_a_reset_in_mid_episode_ends_it_and_invents_no_flag(counter, make_buffer):
    env = record(counter(7), buffer := make_buffer())
    for steps in (2, 3):
        env.reset()
        play(env, steps)
    assert lengths(buffer) == [2, 3]
    assert not buffer[:]["next", "done"].any()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env, buffer: record(Autoreset(env), buffer),
        lambda env, buffer: record(TransformReward(Autoreset(env), lambda r: r + 1), buffer),
        lambda env, buffer: Autoreset(record(env, buffer)),
    ],
    ids=["inside", "deep inside", "outside"],
)
def test_the_autoreset_wrapper_adds_no_reset_step(wrap, counter, make_buffer):
    env = wrap(counter(3), buffer := make_buffer())
    env.reset()
    play(env, 7)
    env.reset()  # Which cancels the pending autoreset.
    play(env, 3)
    steps = [[3, episode, time] for episode in range(3) for time in range(3)]
    assert buffer[:]["observation"].tolist() == steps
    assert lengths(buffer) == [3, 3, 3]


def test_a_step_outside_an_episode_is_refused(counter, make_buffer):
    inner = counter(3)
    inner.reset()
    env = record(inner, buffer := make_buffer())
    with pytest.raises(ResetNeeded):
        env.step(0)
    env.reset()
    play(env, 3)
    with pytest.raises(ResetNeeded):
        env.step(0)
    assert (len(buffer), inner.time) == (3, 3)


def test_no_row_spans_a_step_that_failed(counter, make_buffer):
    inner = TransformReward(counter(7), lambda reward: "oops" if 2 < reward < 3 else reward)
    env = record(inner, buffer := make_buffer())
    env.reset()
    env.step(0)
    with pytest.raises(rs.SchemaError, match="reward must be real numbers"):
        env.step(0)
    with pytest.raises(ResetNeeded):
        env.step(0)
    env.reset()
    env.step(0)
    assert lengths(buffer) == [1, 1]


def test_recorders_that_share_a_buffer_keep_their_episodes_whole_and_apart(counter, make_buffer):
    buffer = make_buffer()
    first, second = record(counter(3), buffer), record(counter(7), buffer)
    first.reset()
    first.step(0)
    second.reset()
    first.step(0)
    play(second, 2)
    buffer.add(buffer[0].apply(torch.zeros_like))
    first.step(0)
    assert [e["observation"][:, 0].tolist() for e in buffer.episodes()] == [[3, 3, 3], [7, 7], [0]]


def test_an_episode_goes_on_in_another_thread(counter, make_buffer):
    env = record(counter(7), buffer := make_buffer())
    env.reset()
    env.step(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(play, env, 2).result()
    env.step(0)
    assert [e["observation"][:, 2].tolist() for e in buffer.episodes()] == [[0, 1, 2, 3]]


def test_the_wrapper_composes_and_leaves_the_buffer_open(make_buffer):
    buffer = make_buffer()
    with RecordEpisodeStatistics(record(gym.make("CartPole-v1"), buffer)) as env:
        env.reset(seed=0)
        info = {}
        while "episode" not in info:
            info = env.step(0)[4]
        assert env.spec.id == "CartPole-v1"
        assert repr(env.env) == f"record({env.env.env}, {buffer!r})"
    assert buffer[:]["next", "reward"].sum() == info["episode"]["r"]


def test_wrong_arguments_are_refused_at_once(counter, make_buffer):
    with pytest.raises(rs.ConfigError, match="Env or VectorEnv first"):
        record(make_buffer(), counter(3))
    with pytest.raises(rs.ConfigError, match="ReplayBuffer second"):
        record(counter(3), make_buffer().storage)
    with pytest.raises(rs.ConfigError, match="num_envs=2, but this is a single"):
        record(counter(3), make_buffer(2))
