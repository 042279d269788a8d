"""Priorities, slices, n-step returns and sharing between processes."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torchrl.data

import replaystore as rs
from benchmarks import state
from benchmarks.harness import Row, best_times, cost, duration, speedup

SLICES, LENGTH, SECONDS = 8, 32, 3


def run() -> Iterator[Row]:
    rows = state.make_rows()
    yield from _priorities(rows)
    yield from _slices(rows)
    n_step = state.our_buffer(rows, n_step=3)
    yield Row("sample 256 with `n_step=3`", duration(best_times({"": n_step.sample}, 200)[""]))
    yield _processes(rows)


def _priorities(rows: Any) -> Iterator[Row]:
    ours, peer = state.our_buffer(rows, sampler="prioritized"), state.cpprb_buffer(rows, True)
    errors = np.abs(
        np.random.default_rng(0).standard_normal((len(rows) // 250, state.BATCH), np.float32)
    )
    ours.update_priority(np.arange(len(rows)), errors.reshape(-1)[: len(rows)])
    peer.update_priorities(np.arange(len(rows)), errors.reshape(-1)[: len(rows)])
    arrays, tensors = cycle(list(errors)), cycle(list(torch.from_numpy(errors)))
    times = best_times(
        {
            "ours": lambda: ours.update_priority(ours.sample(), next(tensors)),
            "peer": lambda: peer.update_priorities(
                peer.sample(state.BATCH)["indexes"], next(arrays)
            ),
        },
        calls=300,
    )
    yield speedup("prioritized: sample 256 and update", times["ours"], "cpprb", times["peer"], 1.3)


def _add_then_sample(buffer: Any, rows: Any, size: int) -> Callable[[], object]:
    steps = cycle(state.episodes_of([*rows[: state.EPISODE]]))
    return lambda: (buffer.add(next(steps)), buffer.sample(size))


def _slices(rows: Any) -> Iterator[Row]:
    def ours(capacity: int) -> Callable[[], object]:
        buffer = rs.ReplayBuffer(
            {"type": "tensor", "capacity": capacity}, sampler={"type": "slice", "length": LENGTH}
        )
        while len(buffer) < capacity:
            buffer.extend(rows[:capacity])
        return _add_then_sample(buffer, rows, SLICES)

    sampler = torchrl.data.SliceSampler(slice_len=LENGTH, end_key=("next", "done"))
    peer = _add_then_sample(state.torchrl_buffer(rows, sampler=sampler), rows, SLICES * LENGTH)
    times = best_times({"ours": ours(len(rows)), "peer": peer}, calls=100)
    work = f"add, then {SLICES} slices of {LENGTH}"
    yield speedup(work, times["ours"], "TorchRL", times["peer"], 15)
    times = best_times({"large": ours(10_000_000), "small": ours(100_000)}, calls=300)
    yield cost(f"{work}, at 10,000,000 rows", times["large"], "100,000 rows", times["small"], 2)


def _repeat(call: Callable[[], object], start: Any, counts: Any, position: int) -> None:
    start.wait()
    end, count = time.perf_counter() + SECONDS, 0
    while time.perf_counter() < end:
        call()
        count += 1
    counts[position] = count


def _processes(rows: Any) -> Row:
    context, step = multiprocessing.get_context("fork"), rows[0].clone()
    with state.our_buffer(rows, "memmap") as buffer:
        calls = [lambda: buffer.add(step), lambda: buffer.add(step), buffer.sample]
        start, counts = context.Barrier(len(calls)), context.Array("q", len(calls))
        workers = [
            context.Process(target=_repeat, args=(c, start, counts, i)) for i, c in enumerate(calls)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    first, second, batches = (count / SECONDS for count in counts[:])
    return Row(
        "`memmap`: two processes add single steps, a third samples 256",
        f"{first:,.0f} and {second:,.0f} steps/s; {batches:,.0f} batches/s",
    )
