"""Environments whose every transition is known in advance."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import replaystore as rs


class Counter(gym.Env):
    """Observes [length, episode, step]. Episodes of 5 steps are truncated; others terminate."""

    def __init__(self, length, reuse=False):
        self.observation_space = gym.spaces.Box(0, 1000, (3,), np.float32)
        self.action_space = gym.spaces.Discrete(1000)
        self.length, self.reuse, self.episode = length, reuse, -1
        self.array = np.zeros(3, np.float32)

    def observe(self):
        self.array[:] = self.length, self.episode, self.time
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        end, cut = self.time == self.length, self.length == 5
        reward = 1 if self.time == 1 else np.float64(self.time + 0.1)
        return self.observe(), reward, end and not cut, end and cut, {}


@pytest.fixture
def counter():
    return Counter


@pytest.fixture
def make_buffer():
    buffers = []

    def make(num_envs=None, storage="tensor"):
        buffers.append(rs.ReplayBuffer({"type": storage, "capacity": 1000}, num_envs=num_envs))
        return buffers[-1]

    yield make
    for buffer in buffers:
        buffer.close()


@pytest.fixture
def vectorize():
    """`kind` is "sync", "async", or "piped": async without shared memory."""
    made = []

    def make(envs, kind, mode, **options):
        makers = [lambda env=env: env for env in envs]
        if kind != "sync":
            options["shared_memory"] = kind == "async"
        vector = SyncVectorEnv if kind == "sync" else AsyncVectorEnv
        made.append(vector(makers, autoreset_mode=mode, **options))
        return made[-1]

    yield make
    for envs in made:
        envs.close()
