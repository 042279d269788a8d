"""Samplers that treat all rows alike."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replaystore._data.dtypes import Array
from replaystore._errors import CorruptionError, EmptyError
from replaystore._plugins import options
from replaystore._plugins.components import Component
from replaystore._protocols import Draw, Storage


class Uniform(Component):
    """Draws with replacement, every live row being equally likely."""

    def sample(self, storage: Storage, batch_size: int, rng: np.random.Generator) -> Draw:
        return Draw(rng.integers(0, len(storage), batch_size))


class WithoutReplacement(Component):
    """Visits each slot once an epoch. Slots filled during an epoch join the next one.

    An epoch's last batch may be short; `drop_last` skips it instead.
    """

    class Options(options.Options):
        drop_last: bool = False
        shuffle: bool = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._remaining: Array = np.empty(0, np.int64)
        self._generation = -1

    def sample(self, storage: Storage, batch_size: int, rng: np.random.Generator) -> Draw:
        least = batch_size if self.options.drop_last else 1
        if len(self._unvisited(storage)) < least:
            length = len(storage)
            if length < least:
                raise EmptyError(f"drop_last needs {batch_size} rows, but there are {length}.")
            self._remaining = rng.permutation(length) if self.options.shuffle else np.arange(length)
        slots, self._remaining = self._remaining[:batch_size].copy(), self._remaining[batch_size:]
        ends_epoch = len(self._remaining) < least
        if ends_epoch:
            self._remaining = self._remaining[:0]
        return Draw(slots, ends_epoch=ends_epoch)

    def _unvisited(self, storage: Storage) -> Array:
        if self._generation != storage.ledger.generation:
            self._generation, self._remaining = storage.ledger.generation, self._remaining[:0]
        return self._remaining

    def get_state(self, storage: Storage) -> dict[str, Any]:
        return {"remaining": self._unvisited(storage)}

    def set_state(
        self, storage: Storage, state: dict[str, Any], relocate: Callable[[Array], Array]
    ) -> None:
        slots = relocate(state["remaining"])
        if slots.ndim != 1:
            raise CorruptionError("The saved epoch is not a list of slots.")
        self._generation, self._remaining = storage.ledger.generation, slots[slots >= 0]
