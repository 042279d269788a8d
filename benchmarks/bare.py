"""The bare limits: the same bytes moved by NumPy alone, with no checks, locks or containers."""

import os
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

Call = Callable[[], object]
_rng = np.random.default_rng(0)


def pack(columns: Sequence[Any]) -> Any:
    """One row of bytes a transition, so that a gather misses the CPU's cache least."""
    return np.hstack([column.reshape(len(column), -1).view(np.uint8) for column in columns])


def _draw(below: int, batch: int) -> Any:
    return (_rng.random(batch) * below).astype(np.intp)


def gather(table: Any, batch: int) -> Call:
    return lambda: table.take(_draw(len(table), batch), axis=0)


def assign(columns: Sequence[Any], length: int | None = None) -> Call:
    """Assigns a row, or `length` rows, to the next place in each column."""
    pairs = [(c.copy(), c[:length].copy() if length else c[0].copy()) for c in columns]
    stride = length or 1
    starts, end = count(0, stride), len(columns[0]) // stride * stride

    def write() -> None:
        start = next(starts) % end
        where = slice(start, start + length) if length else start
        for column, value in pairs:
            column[where] = value

    return write


def windows(table: Any, batch: int, offsets: Sequence[int]) -> Call:
    """Gathers the rows at these offsets from each start: slices, or stacks of frames."""
    steps, starts = np.array(offsets), len(table) - max(offsets)
    return lambda: table.take(_draw(starts, batch)[:, None] + steps, axis=0)


def n_step(table: Any, rewards: Any, batch: int, steps: int, episode: int) -> Call:
    """Gathers each window's first and last rows, and sums its rewards. Episodes are all alike."""
    ahead = np.arange(steps)
    discounts = (0.99**ahead).astype(np.float32)

    def sample() -> object:
        slots = _draw(len(table), batch)
        left = np.minimum(episode - 1 - slots % episode, steps - 1)
        window = rewards.take(slots[:, None] + ahead, mode="clip") * (ahead <= left[:, None])
        return table.take(slots, axis=0), table.take(slots + left, axis=0), window @ discounts

    return sample


def prioritized(table: Any, priorities: Any, batch: int, fan: int = 16) -> Call:
    """Draws from a sum tree, gathers the rows and updates their priorities."""
    levels, sums = [], priorities.astype(np.float64)
    while len(sums) > 1:
        levels.append(np.pad(sums, (0, -len(sums) % fan)).reshape(-1, fan))
        sums = levels[-1].sum(axis=1)
    levels.append(sums.reshape(1, 1))
    sums_before, ones = np.triu(np.ones((fan, fan)), 1), np.ones(fan)
    firsts, updates = np.arange(batch) * fan, priorities[:batch]

    def sample_and_update() -> object:
        mass, slots = _rng.random(batch) * levels[-1][0], np.zeros(batch, np.intp)
        for level in levels[-2::-1]:
            before = level.take(slots, axis=0, mode="clip") @ sums_before
            child = ((before <= mass[:, None]) @ ones).astype(np.intp) - 1
            mass -= before.take(firsts + child)
            slots = slots * fan + child
        rows, values = table.take(slots, axis=0, mode="clip"), updates
        for level in levels[:-1]:
            level.put(slots, values, mode="clip")
            slots //= fan
            values = level.take(slots, axis=0, mode="clip") @ ones
        levels[-1][0] = values[0]
        return rows

    return sample_and_update


def write_and_sync(columns: Sequence[Any], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(columns)
        file.flush()
        os.fsync(file.fileno())
