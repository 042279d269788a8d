"""Buffers of transitions in which a compact format's usual shortcuts are wrong."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
from tensordict import TensorDict

import replaystore as rs
from replaystore.testing._cases import non_tensor, text

Fill = Callable[..., rs.ReplayBuffer]


def transitions(*lengths: int, first: int = 0, n_step: int = 1) -> Any:
    """Episodes that terminate and are truncated in turn. An observation is 100 x episode + t."""
    episode = torch.repeat_interleave(torch.tensor(lengths)).unsqueeze(-1)
    length = torch.tensor(lengths)[episode]
    time = torch.cat([torch.arange(size) for size in lengths]).unsqueeze(-1)
    later, start = torch.minimum(time + n_step, length), 100 * (episode + first)
    done, truncated, parts = time == length - 1, episode % 2 == 1, torch.tensor([0.0, 0.25, 0.5])
    flags = {"done": done, "terminated": done & ~truncated, "truncated": done & truncated}
    root = {"observation": start + time + parts, "action": time % 3}
    following = {"observation": start + later + parts, "reward": (start + time) / 7}
    unset = {name: torch.zeros_like(done) for name in flags}
    return TensorDict({**root, **unset, "next": following | flags}, [len(time)])


def _filling(rows: Callable[[], Any], capacity: int = 40, **settings: Any) -> Fill:
    def fill(**options: Any) -> rs.ReplayBuffer:
        buffer = rs.ReplayBuffer({"type": "tensor", "capacity": capacity}, **settings, **options)
        buffer.extend(rows())
        return buffer

    return fill


def _episodes() -> Any:
    return transitions(3, 1, 5, 7, 1, 4)


def _environments() -> Any:
    return torch.stack([transitions(3, 3, 4), transitions(5, 5, first=3), transitions(10, first=5)])


def _root_reward_and_flags() -> Any:
    rows = _episodes()
    rows["reward"] = rows["next", "reward"].roll(1, 0)
    rows["reward"][5] = -1
    rows["done"][[0, 6]] = rows["truncated"][[6, 9]] = True
    return rows


def _flags_that_disagree() -> Any:
    rows = _episodes()
    rows["next", "terminated"][5] = rows["next", "truncated"][6] = True
    rows["next", "terminated"][2] = False
    return rows


def _strings() -> Any:
    rows, ids = _episodes(), torch.arange(21)
    rows["mission"], rows["next", "mission"] = non_tensor(ids, text), non_tensor(ids + 1, text)
    rows["note"] = non_tensor(ids // 4, text)
    return rows


def _special_floats() -> Any:
    """Neighbours that are equal as numbers but differ in their bits, and the other way round."""
    rows = _episodes()
    now, following = rows["observation"], rows["next", "observation"]
    following[4], now[5] = 0.0, -0.0
    following[5], now[6] = -0.0, 0.0
    following[10] = now[11] = following[12] = now[13] = torch.nan
    now.view(torch.int32)[13] += 1
    rows["next", "reward"][:3, 0] = torch.tensor([torch.nan, -0.0, torch.inf])
    return rows


def _unlike_twins() -> Any:
    """Keys at the root and under `next` that share a name but not a dtype or a shape."""
    rows = _episodes()
    rows["next", "observation"] = rows["next", "observation"].double()
    rows["next", "action"] = rows["action"].repeat(1, 2)
    return rows


def _nested_observations() -> Any:
    rows = _episodes()
    for part in (rows, rows["next"]):
        values = part.pop("observation")
        part["observation"] = {
            "a": values.bfloat16(),
            "b": {"c": values.long(), "d": values[:, :0]},
        }
    return rows


FILLS = {
    "episodes": _filling(_episodes),
    "one_row": _filling(lambda: transitions(1)),
    "n_step": _filling(lambda: transitions(3, 1, 5, 7, n_step=3)),
    "environments": _filling(_environments, num_envs=3),
    "wrapped_environments": _filling(_environments, 17, num_envs=3),
    "undeclared_environments": _filling(lambda: _environments().permute(1, 0).reshape(-1)),
    "wrapped": _filling(_episodes, 13),
    "unfinished": _filling(lambda: _episodes()[:-2]),
    "never_done": _filling(lambda: transitions(30)[:-1], 11),
    "shuffled": _filling(lambda: _episodes()[torch.arange(21) * 8 % 21]),
    "root_reward_and_flags": _filling(_root_reward_and_flags),
    "flags_that_disagree": _filling(_flags_that_disagree),
    "no_reward": _filling(lambda: _episodes().exclude(("next", "reward"))),
    "no_done": _filling(lambda: _episodes().exclude("done", ("next", "done"))),
    "strings": _filling(_strings),
    "special_floats": _filling(_special_floats),
    "unlike_twins": _filling(_unlike_twins),
    "nested_observations": _filling(_nested_observations),
}
every_fill = pytest.mark.parametrize("fill", FILLS.values(), ids=list(FILLS))
