"""The pixels workload: ALE games under a random policy, 84x84 grey, in stacks of 4."""

from collections.abc import Iterator
from typing import Any

import ale_py
import gymnasium
import numpy as np
import torch
from tensordict import TensorDict

GAMES = ("Pong", "MsPacman")
BATCH = 32


def play(game: str) -> Iterator[Any]:
    """TED rows, for ever."""
    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    screen: Any = gymnasium.wrappers.AtariPreprocessing(
        gymnasium.make(f"ALE/{game}-v5", frameskip=1)
    )
    env: Any = gymnasium.wrappers.FrameStackObservation(screen, 4)
    env.action_space.seed(0)
    pixels, _ = env.reset(seed=0)
    while True:
        action = env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        after = {
            "pixels": torch.from_numpy(np.array(following)),
            "reward": torch.tensor([float(reward)]),
            **_flags(terminated, truncated),
        }
        row = {
            "pixels": torch.from_numpy(np.array(pixels)),
            "action": torch.tensor(action),
            **_flags(False, False),
        }
        yield TensorDict({**row, "next": after})
        pixels = env.reset()[0] if terminated or truncated else following


def _flags(terminated: bool, truncated: bool) -> dict[str, torch.Tensor]:
    flags = {"done": terminated or truncated, "terminated": terminated, "truncated": truncated}
    return {name: torch.tensor([bool(flag)]) for name, flag in flags.items()}
