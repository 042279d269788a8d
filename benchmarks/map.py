"""Setting and getting a batch of distinct keys, each an observation of 8 floats and an action."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torchrl.data
from tensordict import TensorDict

from benchmarks.harness import Row, best_times, speedup
from replaystore_map import TensorDictMap

IN_KEYS = ["observation", "action"]
MAPS: dict[str, Any] = {"ours": TensorDictMap, "TorchRL": torchrl.data.TensorDictMap}


def run() -> Iterator[Row]:
    yield from _compare(20_000, repeats=15, target=4)
    yield from _compare(1_000_000, repeats=2, target=None)


def _compare(count: int, repeats: int, target: float | None) -> Iterator[Row]:
    keys = {"observation": torch.randn(count, 8), "action": torch.randint(18, (count, 1))}
    values = {"value": torch.randn(count, 4), "id": torch.arange(count).unsqueeze(-1)}
    source, dest = TensorDict(keys, [count]), TensorDict(values, [count])
    maps: dict[str, Any] = {}

    def fill(name: str) -> None:
        maps[name][source.copy()] = dest  # TorchRL adds an entry to the keys that it is given.

    def look_up(name: str) -> Any:
        return maps[name][source]

    def start_afresh() -> None:
        for name, kind in MAPS.items():
            maps[name] = kind.from_tensordict_pair(source, dest, IN_KEYS, max_size=count)

    def compare(work: str, action: Any, **options: Any) -> Row:
        times = best_times({n: partial(action, n) for n in MAPS}, repeats=repeats, **options)
        return speedup(f"map: {work}", times["ours"], "TorchRL", times["TorchRL"], target)

    yield compare(f"set {count:,} new keys", fill, between=start_afresh)
    fill("ours")  # TorchRL's turn came last, so only its map is full.
    yield compare(f"set {count:,} stored keys", fill)
    yield compare(f"get {count:,} keys", look_up)
    if not torch.equal(look_up("ours")["id"], dest["id"]):
        raise AssertionError("The map returned other values than it was given.")
