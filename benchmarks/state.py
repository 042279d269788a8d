"""The state workload: TED rows with 17 observations and 6 actions, in episodes of 1,000."""

from typing import Any

import cpprb
import torch
import torchrl.data
from tensordict import TensorDict

import replaystore as rs

ROWS, EPISODE, BATCH = 1_000_000, 1_000, 256


def make_rows(count: int = ROWS) -> Any:
    """Whole episodes, in which each observation is the one that the step before led to."""
    episodes = -(-count // EPISODE)
    states = torch.randn(episodes, EPISODE + 1, 17)
    ends = (torch.arange(episodes * EPISODE) % EPISODE == EPISODE - 1).unsqueeze(-1)
    rows = {
        "observation": states[:, :-1].flatten(0, 1),
        "action": torch.randn(len(ends), 6),
        **{flag: torch.zeros_like(ends) for flag in ("done", "terminated", "truncated")},
        "next": {
            "observation": states[:, 1:].flatten(0, 1),
            "reward": torch.randn(len(ends), 1),
            "done": ends,
            "terminated": torch.zeros_like(ends),
            "truncated": ends.clone(),
        },
    }
    return TensorDict(rows, batch_size=[len(ends)])[:count]


def episodes_of(items: list[Any]) -> list[Any]:
    """Keep every episode end, but reuse the other items: fresh data is in the CPU's cache."""
    ordinary = items[0].clone()
    return [item.clone() if item["next", "done"].any() else ordinary for item in items]


def our_buffer(rows: Any, storage: str = "tensor", **options: Any) -> rs.ReplayBuffer:
    options.setdefault("batch_size", BATCH)
    buffer = rs.ReplayBuffer({"type": storage, "capacity": len(rows)}, **options)
    buffer.extend(rows)
    return buffer


def torchrl_buffer(rows: Any, storage: str = "tensor", **options: Any) -> Any:
    """The plain ReplayBuffer, which is quicker than TensorDictReplayBuffer."""
    kind = torchrl.data.LazyTensorStorage if storage == "tensor" else torchrl.data.LazyMemmapStorage
    buffer = torchrl.data.ReplayBuffer(storage=kind(len(rows)), batch_size=BATCH, **options)
    buffer.extend(rows)
    return buffer


def cpprb_buffer(rows: Any, prioritized: bool = False) -> Any:
    """With the five fields that cpprb's users keep, where the others hold all ten."""
    columns = {
        "obs": rows["observation"],
        "act": rows["action"],
        "rew": rows["next", "reward"],
        "next_obs": rows["next", "observation"],
        "done": rows["next", "done"],
    }
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    buffer = kind(len(rows), {name: {"shape": c.shape[1]} for name, c in columns.items()})
    buffer.add(**{name: column.numpy() for name, column in columns.items()})
    return buffer
