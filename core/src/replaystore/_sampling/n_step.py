"""n-step returns, worked out when a batch is drawn."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replaystore._data.dtypes import Array, Columns
from replaystore._data.schema import Schema
from replaystore._data.tensors import cast_exactly, on_host, to_tensor
from replaystore._errors import SchemaError
from replaystore._protocols import Storage
from replaystore._sampling.links import Links


class NStep:
    """Joins each drawn row to the row up to `steps - 1` further on in its episode.

    Columns under `next` come from that later row, but for rewards, which are summed.
    """

    def __init__(
        self, storage: Storage, schema: Schema, done: str, steps: int, gamma: float
    ) -> None:
        group = done.partition("/")[0] if "/" in done else "next"
        self._later = {name for name in schema.fields if name.startswith(f"{group}/")}
        self._rewards = _rewards(self._later, schema, group)
        if not self._rewards or any(schema.fields[n].kind != "tensor" for n in self._rewards):
            raise SchemaError(
                f"n_step sums the fixed-shape key {(group, 'reward')}, but the rows have only "
                f"{list(schema.fields)}."
            )
        self._names, self._steps = tuple(schema.fields), steps
        self._links = Links(len(storage.ledger.last), steps)
        self._discounts = gamma ** np.arange(steps + 1)

    def windows(self, storage: Storage, slots: Array) -> Array:
        self._links.update(storage.ledger)
        return self._links.windows(slots)

    def gather(
        self, storage: Storage, windows: Array, names: Sequence[str] | None
    ) -> tuple[Columns, dict[str, Array]]:
        names = self._names if names is None else names
        real = windows >= 0
        counts = real.sum(axis=1)
        first, final = windows[:, 0].copy(), windows[np.arange(len(windows)), counts - 1]
        later = [name for name in names if name in self._later and name not in self._rewards]
        columns = storage.gather(first, [name for name in names if name not in self._later])
        columns |= storage.gather(final, later)
        rewards = storage.gather(windows[real], [name for name in names if name in self._rewards])
        for name, column in rewards.items():
            columns[name] = self._discounted(column, real, counts)
        steps = counts[:, None]
        info = {"steps_to_next_obs": steps, "gamma": self._discounts[steps].astype(np.float32)}
        return columns, info

    def _discounted(self, column: Any, real: Array, counts: Array) -> Any:
        rewards = on_host(column)
        wide = cast_exactly(rewards, np.dtype(np.float64), rounding=True)
        if wide is None:
            raise SchemaError(f"n_step cannot sum rewards of dtype {rewards.dtype}.")
        weights = self._discounts[np.nonzero(real)[1]].reshape(-1, *[1] * (wide.ndim - 1))
        sums = np.add.reduceat(wide * weights, np.cumsum(counts) - counts)
        # Integer and half-precision rewards could not hold a discounted sum.
        sums = sums if rewards.dtype == np.float64 else sums.astype(np.float32)
        return sums if isinstance(column, np.ndarray) else to_tensor(sums).to(column.device)


def _rewards(later: set[str], schema: Schema, group: str) -> set[str]:
    """`next/reward`, and those of groups of agents, but not one that is part of an observation."""
    named = {name for name in later if "reward" in name.split("/")[1:]}
    top = {name for name in named if name.split("/")[1] == "reward"}
    others = {name for name in named if name.split("/")[1] not in ("observation", "info")}
    return top | {n for n in others if not top or n.removeprefix(f"{group}/") not in schema.fields}
