"""Records Gymnasium environments into replay buffers."""

from typing import Any, TypeVar, overload

import gymnasium as gym
from gymnasium.vector import VectorEnv

import replaystore as rs
from replaystore_gymnasium._single import Recorder
from replaystore_gymnasium._vector import VectorRecorder

__all__ = ["record"]

_Obs = TypeVar("_Obs")
_Act = TypeVar("_Act")
_Array = TypeVar("_Array")


@overload
def record(env: gym.Env[_Obs, _Act], buffer: rs.ReplayBuffer) -> gym.Env[_Obs, _Act]: ...
@overload
def record(
    env: VectorEnv[_Obs, _Act, _Array], buffer: rs.ReplayBuffer
) -> VectorEnv[_Obs, _Act, _Array]: ...
def record(env: Any, buffer: rs.ReplayBuffer) -> Any:
    """Wrap an environment so that every step adds its transition to `buffer`, as TED.

    The wrapper takes and returns what `env` does. A vector environment needs a buffer with the
    same `num_envs`. Closing the wrapper leaves the buffer open.
    """
    if not isinstance(env, gym.Env | VectorEnv):
        raise rs.ConfigError(
            f"record(env, buffer) takes a gymnasium Env or VectorEnv first, not {env!r:.80}."
        )
    if not isinstance(buffer, rs.ReplayBuffer):
        raise rs.ConfigError(
            f"record(env, buffer) takes a replaystore.ReplayBuffer second, not {buffer!r:.80}."
        )
    return VectorRecorder(env, buffer) if isinstance(env, VectorEnv) else Recorder(env, buffer)
