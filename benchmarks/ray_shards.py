"""A buffer on two Ray shards beside TorchRL's RayReplayBuffer, and what each step costs."""

import resource
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import replaystore as rs
from benchmarks.harness import scaled, take_turns
from benchmarks.results import OURS, TORCHRL, Figures, Result, at_least, seconds
from benchmarks.state import BATCH, ROWS, make_rows
from replaystore_ray.testing import local_cluster

SHARDS, CALLS = 2, scaled(256, 16)


def run() -> Iterator[Result]:
    with local_cluster(nodes=2, cpus=2):
        rows = make_rows()
        with empty_buffer(ROWS) as ours:
            yield from _beside_torchrl(ours, rows)
            yield from _costs(ours, rows)


def empty_buffer(capacity: int) -> Any:
    storage = {"type": "ray", "shards": SHARDS, "capacity": capacity}
    return rs.ReplayBuffer(storage, batch_size=BATCH)


def insert(buffer: Any, parts: Iterable[Any]) -> None:
    for part in parts:
        buffer.extend(part)
    len(buffer)  # Every row has reached its shard.


def sample(buffer: Any) -> None:
    for _ in range(CALLS):
        buffer.sample()


def time_runs(buffers: dict[str, Any], work: Callable[[Any], None], calls: int) -> Figures:
    """Seconds a call, where `work` makes a run of `calls` of them."""
    times = take_turns({name: partial(work, b) for name, b in buffers.items()}, repeats=3)
    return {name: [turn / calls for turn in turns] for name, turns in times.items()}


def shards_peak(buffer: Any) -> int:
    """The most memory that the shards' processes have held, in bytes."""
    peaks = buffer.storage.client.ask_all(
        "__ray_call__", lambda _: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    return int(sum(peaks)) * 1024


def _beside_torchrl(ours: Any, rows: Any) -> Iterator[Result]:
    from torchrl.data import LazyTensorStorage, RayReplayBuffer

    theirs = RayReplayBuffer(storage=partial(LazyTensorStorage, ROWS), batch_size=BATCH)
    # Cloned, or TorchRL would pickle all the memory that a slice points into.
    for part in rows.split(50_000):
        ours.extend(part)
        theirs.extend(part.clone())

    def alternate(buffer: Any, parts: list[Any]) -> None:
        for part in parts:
            buffer.extend(part)
            buffer.sample()

    small = [part.clone() for part in rows[: CALLS * BATCH].split(BATCH)]
    large = [part.clone() for part in rows[: CALLS // 4 * 4096].split(4096)]
    goal = [at_least(2, TORCHRL)]
    works: list[tuple[str, Callable[[Any], None], int, list[Any]]] = [
        (f"extend by {BATCH}", partial(insert, parts=small), len(small), goal),
        ("extend by 4,096", partial(insert, parts=large), len(large), goal),
        (f"sample {BATCH}", sample, CALLS, goal),
        (f"extend by {BATCH}, then sample {BATCH}", partial(alternate, parts=small[:16]), 16, []),
    ]
    for work, call, calls, targets in works:
        times = time_runs({OURS: ours, TORCHRL: theirs}, call, calls)
        yield seconds(f"`ray`: {work}", times, *targets)
    theirs.close()


def _costs(ours: Any, rows: Any) -> Iterator[Result]:
    """Processor time, which says what each process could do with a core of its own."""
    client, part = ours.storage.client, rows[:BATCH].clone()

    def spent(work: Callable[[], object], calls: int) -> tuple[float, float]:
        def clocks() -> tuple[float, float]:
            ours.storage.flush()
            shards = client.ask_all("__ray_call__", lambda _: time.process_time())
            return time.process_time(), sum(shards)

        before = clocks()
        for _ in range(calls):
            work()
        after = clocks()
        return (after[0] - before[0]) / calls, (after[1] - before[1]) / calls

    for work, call, calls, units in (
        ("a call to one shard", client.poll, CALLS, SHARDS),
        ("an inserted row, calls included", partial(ours.extend, part), 4 * CALLS, BATCH),
        ("a sampled row, calls included", ours.sample, 4 * CALLS, BATCH),
    ):
        mine, theirs = spent(call, calls)
        times = {OURS: [mine / units], "in a shard": [theirs / units]}
        yield seconds(f"the client's CPU time for {work}", times)
