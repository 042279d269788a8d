"""Copies a storage whole, side arrays included, for `pickle` and `copy`."""

from collections.abc import Mapping
from typing import Any

from replaystore._checkpoint import in_memory
from replaystore._checkpoint.hooks import HookSet
from replaystore._checkpoint.manifest import MAIN
from replaystore._checkpoint.parts import Part
from replaystore._checkpoint.restore import restore
from replaystore._data.dtypes import Array
from replaystore._protocols import Storage
from replaystore._storage.ledger import MARKS


def copy_out(storage: Storage, side_arrays: Mapping[str, Array]) -> dict[str, Any]:
    arrays: dict[str, Array] = {}

    def capture() -> tuple[None, None]:
        arrays.update((name, a.copy()) for name, a in side_arrays.items() if name not in MARKS)
        return None, None

    parts = {MAIN: Part(MAIN, storage, HookSet(), capture=capture)}
    return {"rows": in_memory.to_state_dict(parts, allow_pickle=True), "side_arrays": arrays}


def copy_in(storage: Storage, state: Mapping[str, Any]) -> None:
    saved = in_memory.from_state_dict(state["rows"])
    restore({MAIN: Part(MAIN, storage, HookSet())}, saved, allow_pickle=True)
    # The counters come too, so that what samplers derived from these rows still applies.
    for name, array in state["side_arrays"].items():
        storage.side_array(name, len(array), array.dtype)[: len(array)] = array
