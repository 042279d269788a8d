"""The peers' buffers, full of state rows, each set up in its quickest ordinary way."""

from collections.abc import Callable, Iterable
from itertools import cycle
from typing import Any

import cpprb
import numpy as np
import torchrl.data
from gymnasium.spaces import Box
from stable_baselines3.common import buffers

from benchmarks.state import BATCH, five_fields


def torchrl_buffer(rows: Any, storage: str = "tensor", **options: Any) -> Any:
    """The plain ReplayBuffer, which is quicker than TensorDictReplayBuffer."""
    kind = torchrl.data.LazyTensorStorage if storage == "tensor" else torchrl.data.LazyMemmapStorage
    buffer = torchrl.data.ReplayBuffer(storage=kind(len(rows)), batch_size=BATCH, **options)
    buffer.extend(rows)
    return buffer


def empty_cpprb(rows: Any, kind: Any = cpprb.ReplayBuffer, **options: Any) -> Any:
    shapes = {name: {"shape": field.shape[1]} for name, field in five_fields(rows).items()}
    return kind(len(rows), shapes, **options)


def cpprb_buffer(rows: Any, kind: Any = cpprb.ReplayBuffer, **options: Any) -> Any:
    buffer = empty_cpprb(rows, kind, **options)
    buffer.add(**five_fields(rows))
    return buffer


def cpprb_feeding(buffer: Any, items: Iterable[dict[str, Any]]) -> Callable[[], object]:
    source, add = cycle(items), buffer.add
    return lambda: add(**next(source))


def sb3_buffer(rows: Any, kind: Any = buffers.ReplayBuffer, **options: Any) -> Any:
    """Without the handling of timeouts, which is a sixth field and slows `add`."""
    obs, next_obs, act, rew, done = five_fields(rows).values()
    spaces = (Box(-np.inf, np.inf, field.shape[1:]) for field in (obs, act))
    buffer = kind(len(rows), *spaces, "cpu", handle_timeout_termination=False, **options)
    # It adds a row at a time, which would take seconds.
    buffer.observations[:, 0], buffer.next_observations[:, 0] = obs, next_obs
    buffer.actions[:, 0], buffer.rewards[:], buffer.dones[:], buffer.full = act, rew, done, True
    return buffer


def sb3_feeding(write: Any, items: Iterable[dict[str, Any]]) -> Callable[[], object]:
    """For `add` or `extend`. Both want `infos`, which nothing reads."""
    source: Any = cycle([(*item.values(), [{}] * len(item["done"])) for item in items])
    return lambda: write(*next(source))
