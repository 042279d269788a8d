"""Recovers the final observations that SAME_STEP autoreset moves into the infos."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

import replaystore as rs
from replaystore_gymnasium._layout import Layout
from replaystore_gymnasium._values import Array


class FinalObservations:
    """Gymnasium resets without copying the final observation, so a reused array loses it."""

    def __init__(self, env: VectorEnv[Any, Any, Any], layout: Layout) -> None:
        self._base, self._layout = env.unwrapped, layout
        self._trusted: set[int] = set()  # Columns that need no more checks.

    @contextmanager
    def protected(self) -> Iterator[None]:
        """Have sub-environments copy their final observations, if they are in this process."""
        base = self._base
        if not isinstance(base, SyncVectorEnv):
            yield
            return
        envs = base.envs
        base.envs = [_CopyFinal(env) for env in envs]
        try:
            yield
        finally:
            base.envs = envs

    def restore(
        self, before: list[Array], shown: list[Array], infos: Any, ended: list[int]
    ) -> list[Array]:
        """`shown`, with the final observation in place of the next episode's first."""
        after = [column.copy() for column in shown]
        for env in ended:
            for number, final in enumerate(self._layout.copy(_find(infos, env), ())):
                after[number][env, ...] = final
                if not isinstance(self._base, SyncVectorEnv) and number not in self._trusted:
                    self._check(number, before[number][env], final, shown[number][env])
        return after

    def _check(self, number: int, before: Array, final: Array, first: Array) -> None:
        if not final.ndim:
            return  # Numbers and strings cannot be changed in place.
        if final.tobytes() != first.tobytes():
            self._trusted.add(number)
        elif final.tobytes() != before.tobytes():
            self._trusted.add(number)
            # Not an error, since an episode may really end where the next begins.
            warnings.warn(
                "A final observation equals the first of the next episode. If the environment "
                "reuses its observation arrays, SAME_STEP autoreset overwrites them, and the "
                "recorded final observations are wrong. Return copies, or use NEXT_STEP.",
                stacklevel=4,
            )


class _CopyFinal(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = deepcopy(observation)
        return observation, reward, terminated, truncated, info


def _find(infos: Any, env: int) -> Any:
    if isinstance(infos, list):  # From the DictInfoToList wrapper.
        final = infos[env].get("final_obs")
    else:
        finals = infos.get("final_obs")
        final = None if finals is None else _row(finals, env)
    if final is None:
        raise rs.SchemaError(
            f"Environment {env} ended its episode under SAME_STEP autoreset, but the infos have "
            "no 'final_obs' for it. Record before any wrapper that drops it, or use NEXT_STEP."
        )
    return final


def _row(finals: Any, env: int) -> Any:
    """Gymnasium lists final observations one by one; native vector environments batch them."""
    if isinstance(finals, dict):
        return {key: _row(part, env) for key, part in finals.items()}
    return finals[env]
