"""Writes steps to a buffer as TED rows."""

import threading
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gymnasium import Space

import replaystore as rs
from replaystore_gymnasium._layout import layout_of, new_tensordict
from replaystore_gymnasium._values import Array, Shape, copy_numbers

_FLAG, _REWARD = np.dtype(bool), np.dtype(np.float32)


class Outcome(NamedTuple):
    """The reward and flags of a step, each of shape `[..., 1]`."""

    reward: Array
    terminated: Array
    truncated: Array
    done: Array

    @classmethod
    def of(cls, reward: Any, terminated: Any, truncated: Any, batch: Shape) -> "Outcome":
        shape = (*batch, 1)
        terminated = copy_numbers(terminated, _FLAG, shape, "flag 'terminated'")
        truncated = copy_numbers(truncated, _FLAG, shape, "flag 'truncated'")
        reward = copy_numbers(reward, _REWARD, shape, "reward")
        return cls(reward, terminated, truncated, terminated | truncated)


class _LatestWrites(threading.local):
    """For each buffer, a token of the last write that a recorder made to it in this thread."""

    def __init__(self) -> None:
        self.tokens: WeakKeyDictionary[rs.ReplayBuffer, object] = WeakKeyDictionary()


_latest = _LatestWrites()


class Transitions:
    def __init__(
        self, buffer: rs.ReplayBuffer, observations: Space[Any], actions: Space[Any]
    ) -> None:
        self.observations = layout_of(observations, "observation")
        self.actions = layout_of(actions, "action")
        self._buffer = buffer
        self._token = object()
        self._restarted: set[int] = set()

    def restart(self, env_ids: list[int]) -> None:
        """Say that the next rows of these environments begin new episodes."""
        self._restarted.update(env_ids)

    def add(
        self,
        before: list[Array],
        action: list[Array],
        after: list[Array],
        outcome: Outcome,
        env_ids: list[int] | None = None,
    ) -> None:
        """Add one row for every environment, or for those in `env_ids` only."""
        if env_ids is not None:
            before, action, after = ([c[env_ids] for c in part] for part in (before, action, after))
            outcome = Outcome(*(column[env_ids] for column in outcome))
        batch = outcome.done.shape[:-1]
        unset = torch.from_numpy(np.zeros(outcome.done.shape, bool))
        following = {
            "observation": self.observations.build(iter(after), batch),
            "reward": torch.from_numpy(outcome.reward),
            "done": torch.from_numpy(outcome.done),
            "terminated": torch.from_numpy(outcome.terminated),
            "truncated": torch.from_numpy(outcome.truncated),
        }
        row = {
            "observation": self.observations.build(iter(before), batch),
            "action": self.actions.build(iter(action), batch),
            "done": unset,
            "terminated": unset,
            "truncated": unset,
            "next": new_tensordict(following, batch),
        }
        self._end_broken_episodes()
        self._buffer.add(new_tensordict(row, batch), env_ids=env_ids)

    def _end_broken_episodes(self) -> None:
        buffer = self._buffer
        # A buffer follows episodes per thread. If another recorder wrote from this thread, or this
        # one from another, the episodes that are open here are not the ones that go on.
        if _latest.tokens.get(buffer) is not self._token:
            buffer.end_episodes()
        elif self._restarted:
            buffer.end_episodes(sorted(self._restarted) if buffer.num_envs else None)
        self._restarted.clear()
        self._token = _latest.tokens[buffer] = object()
