"""A buffer on two Ray shards beside TorchRL's RayReplayBuffer, and what each step costs."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import replaystore as rs
from benchmarks.harness import Row, best_times, verdict
from benchmarks.state import BATCH, ROWS, make_rows
from replaystore_ray.testing import local_cluster

SHARDS, CALLS, PEER = 2, 256, "RayReplayBuffer"


def run() -> Iterator[Row]:
    with local_cluster(nodes=2, cpus=2):
        rows, storage = make_rows(), {"type": "ray", "shards": SHARDS, "capacity": ROWS}
        with rs.ReplayBuffer(storage, batch_size=BATCH) as ours:
            yield from _beside_torchrl(ours, rows)
            yield from _costs(ours, rows)


def _beside_torchrl(ours: Any, rows: Any) -> Iterator[Row]:
    from torchrl.data import LazyTensorStorage, RayReplayBuffer

    theirs = RayReplayBuffer(storage=partial(LazyTensorStorage, ROWS), batch_size=BATCH)
    # Cloned, or TorchRL would pickle all the memory that a slice points into.
    for part in rows.split(50_000):
        ours.extend(part)
        theirs.extend(part.clone())

    def insert(buffer: Any, parts: list[Any]) -> None:
        for part in parts:
            buffer.extend(part)
        len(buffer)  # Every row has reached its shard.

    def sample(buffer: Any) -> None:
        for _ in range(CALLS):
            buffer.sample()

    def alternate(buffer: Any, parts: list[Any]) -> None:
        for part in parts:
            buffer.extend(part)
            buffer.sample()

    small = [part.clone() for part in rows[: CALLS * BATCH].split(BATCH)]
    large = [part.clone() for part in rows[: 64 * 4096].split(4096)]
    works: list[tuple[str, Callable[[Any], None], int, float | None]] = [
        (f"Insert, {BATCH} rows a call", partial(insert, parts=small), CALLS * BATCH, 2),
        ("Insert, 4,096 rows a call", partial(insert, parts=large), 64 * 4096, 2),
        (f"Sample, {BATCH} rows a call", sample, CALLS * BATCH, 2),
        (
            "One client inserts and samples in turn",
            partial(alternate, parts=small[:16]),
            16 * BATCH,
            None,
        ),
    ]
    for work, call, count, target in works:
        best = best_times({"ours": partial(call, ours), PEER: partial(call, theirs)}, repeats=3)
        ratio = best[PEER] / best["ours"]
        goal = verdict(f"at least {target}x", ratio >= target) if target else ""
        rates = [f"{count / seconds:,.0f} rows/s" for seconds in best.values()]
        yield Row(work, rates[0], f"{PEER} {rates[1]}", f"{ratio:.1f}x", goal)
    theirs.close()


def _costs(ours: Any, rows: Any) -> Iterator[Row]:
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
        ("a call to one shard", client.poll, 200, SHARDS),
        ("an inserted row, calls included", partial(ours.extend, part), 1024, BATCH),
        ("a sampled row, calls included", ours.sample, 1024, BATCH),
    ):
        mine, theirs = (seconds / units * 1e6 for seconds in spent(call, calls))
        yield Row(f"CPU time for {work}", f"client {mine:.2f} µs, shard {theirs:.2f} µs")
