"""Sampling and adding Atari transitions."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import cpprb
import numpy as np
import torch
import torchrl.data

import replaystore as rs
from benchmarks import atari
from benchmarks.harness import Row, best_times, cost, speedup

ROWS, ADDED, CALLS = 10_000, 100, 100


def run() -> Iterator[Row]:
    for game in atari.GAMES:
        steps = list(islice(atari.play(game), ROWS + 15 * ADDED))
        rows = torch.stack(steps[:ROWS])
        buffers = {
            "frames": ours("frames"),
            "plain frames": ours("frames", codec=None),
            "compressed": ours("compressed"),
            "tensor": torchrl.data.ReplayBuffer(storage=torchrl.data.LazyTensorStorage(ROWS)),
        }
        for buffer in buffers.values():
            buffer.extend(rows)
        buffers["list"] = compressed_list(ROWS)
        for step in steps[:ROWS]:
            buffers["list"].add(step)
        buffers["cpprb"] = cpprb_buffer(rows)
        times = best_times(
            {n: partial(b.sample, atari.BATCH) for n, b in buffers.items()}, CALLS, 7
        )
        work = f"{game}: sample {atari.BATCH} from"
        yield speedup(f"{work} `frames`", times["frames"], "TorchRL tensor", times["tensor"], 1.5)
        yield cost(
            f"{work} `frames`, `codec=None`", times["plain frames"], "cpprb", times["cpprb"], 1.5
        )
        yield speedup(
            f"{work} `compressed`", times["compressed"], "TorchRL compressed list", times["list"], 1
        )
        fresh = dict.fromkeys(("frames", "compressed"), steps[ROWS:])
        fresh["list"] = [step.flatten_keys() for step in steps[ROWS:]]
        times = best_times({n: partial(_add, buffers[n], iter(s)) for n, s in fresh.items()}, ADDED)
        for name in ("frames", "compressed"):
            yield speedup(
                f"{game}: add to `{name}`", times[name], "TorchRL compressed list", times["list"], 1
            )


def ours(storage: str, capacity: int = ROWS, **options: Any) -> rs.ReplayBuffer:
    return rs.ReplayBuffer({"type": storage, "capacity": capacity, **options})


def compressed_list(capacity: int) -> Any:
    return torchrl.data.ReplayBuffer(storage=torchrl.data.CompressedListStorage(capacity))


def cpprb_buffer(rows: Any) -> Any:
    """With its own sharing of frames, which needs the stack axis last."""
    fields = {"obs": {"shape": (84, 84, 4), "dtype": np.uint8}, "act": {}, "rew": {}, "done": {}}
    buffer = cpprb.ReplayBuffer(len(rows), fields, next_of="obs", stack_compress="obs")
    for row in rows:
        buffer.add(
            obs=row["pixels"].permute(1, 2, 0).numpy(),
            next_obs=row["next", "pixels"].permute(1, 2, 0).numpy(),
            act=row["action"].numpy(),
            rew=row["next", "reward"].numpy(),
            done=row["next", "done"].numpy(),
        )
        if row["next", "done"]:
            buffer.on_episode_end()
    return buffer


def _add(buffer: Any, steps: Iterator[Any]) -> None:
    buffer.add(next(steps))
