"""Records a vector environment, in any autoreset mode."""

from contextlib import nullcontext
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

import replaystore as rs
from replaystore_gymnasium._final import FinalObservations
from replaystore_gymnasium._layout import has_text
from replaystore_gymnasium._transitions import Outcome, Transitions
from replaystore_gymnasium._values import Array


class VectorRecorder(VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any], buffer: rs.ReplayBuffer) -> None:
        super().__init__(env)
        if buffer.num_envs != env.num_envs:
            raise rs.ConfigError(
                f"The buffer has num_envs={buffer.num_envs}, but the vector environment has "
                f"{env.num_envs}. Create the buffer with num_envs={env.num_envs}."
            )
        self._mode = _autoreset_mode(env)
        self._batch = (env.num_envs,)
        self._transitions = Transitions(
            buffer, env.single_observation_space, env.single_action_space
        )
        base = env.unwrapped
        shared = isinstance(base, AsyncVectorEnv) and base.shared_memory
        if shared and has_text(self._transitions.observations):
            raise rs.ConfigError(
                "AsyncVectorEnv never updates Text observations that are in shared memory. "
                "Create it with shared_memory=False."
            )
        # Without shared memory, its workers carry out a pending autoreset even after a reset.
        self._reset_cancels_autoreset = shared or not isinstance(base, AsyncVectorEnv)
        self._finals = FinalObservations(env, self._transitions.observations)
        self._observations: list[Array] = []
        # Which environments may step, and for which of them that step will be a reset.
        self._ready = np.zeros(self._batch, bool)
        self._resetting = np.zeros(self._batch, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        # Read first, because Gymnasium removes it from the caller's dict.
        mask = None if options is None else options.get("reset_mask")
        ready, self._ready = self._ready, np.zeros(self._batch, bool)
        observations, infos = self.env.reset(seed=seed, options=options)
        shown = self._transitions.observations.copy(observations, self._batch)
        fresh = self._were_reset(mask, shown)
        for column, earlier in zip(shown, self._observations, strict=False):
            column[~fresh] = earlier[~fresh]
        if self._reset_cancels_autoreset:
            self._resetting &= ~fresh
        self._transitions.restart(_ids(fresh))
        self._observations, self._ready = shown, ready | fresh
        return observations, infos

    def _were_reset(self, mask: Any, shown: list[Array]) -> Array:
        everything = np.ones(self._batch, bool)
        if mask is None:
            return everything
        fresh = np.array(mask, bool)
        if isinstance(self.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return fresh
        # Some native vector environments, CartPole's among them, ignore the mask.
        kept = all(
            np.array_equal(now[~fresh], earlier[~fresh], equal_nan=now.dtype.kind == "f")
            for now, earlier in zip(shown, self._observations, strict=False)
        )
        return fresh if kept else everything

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if not self._ready.all():
            raise ResetNeeded(
                f"Reset the environments {_ids(~self._ready)} before step(): they have begun no "
                "episode since record(), or the last step ended it or failed."
            )
        transitions, before = self._transitions, self._observations
        taken = transitions.actions.copy(actions, self._batch)
        self._ready[:] = False  # If what follows fails, the environments' state is unknown.
        same_step = self._mode is AutoresetMode.SAME_STEP
        with self._finals.protected() if same_step else nullcontext():
            observations, rewards, terminated, truncated, infos = result = self.env.step(actions)
        outcome = Outcome.of(rewards, terminated, truncated, self._batch)
        ended = outcome.done[:, 0]
        stepped = ~self._resetting | ended  # A reset never ends an episode.
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended.copy()
        after = shown = transitions.observations.copy(observations, self._batch)
        if same_step and ended.any():
            after = self._finals.restore(before, shown, infos, _ids(ended))
        if stepped.any():
            transitions.add(before, taken, after, outcome, None if stepped.all() else _ids(stepped))
        self._observations = shown
        self._ready[:] = ~ended if self._mode is AutoresetMode.DISABLED else True
        return result

    def __repr__(self) -> str:
        return f"record({self.env}, {self._transitions.buffer!r})"


def _ids(mask: Array) -> list[int]:
    return mask.nonzero()[0].tolist()


def _autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    base = env.unwrapped
    if isinstance(base, SyncVectorEnv | AsyncVectorEnv) and env.metadata is base.metadata:
        # Earlier releases share one metadata dict between all vectors of an environment class.
        return base.autoreset_mode
    try:
        return AutoresetMode(env.metadata.get("autoreset_mode"))
    except ValueError:
        raise rs.ConfigError(
            f"{env} does not say how it resets, so its steps cannot be told from its resets. Set "
            "env.metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
        ) from None
