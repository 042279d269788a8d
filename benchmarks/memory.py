"""The peak memory that saving or loading 4 GB takes beyond the rows. It needs Linux."""

import tempfile
from collections.abc import Iterator
from typing import Any

import replaystore as rs
from benchmarks import state
from benchmarks.harness import in_new_process, peak_bytes, resident_bytes, scaled, two_at_once
from benchmarks.results import OURS, Result, size, under

ROWS, BLOCK, FORMATS = scaled(24_000_000, 200), 20_000, ("native", "flat", "nested", "memmap", "h5")


def run() -> Iterator[Result]:
    cases = [(name, ROWS) for name in FORMATS]
    for name, extras in zip(FORMATS, two_at_once(checkpoint_peaks, cases), strict=True):
        for work, extra in extras.items():
            work = f"`{name}`: extra memory to {work} {ROWS:,} rows"
            yield size(work, {OURS: extra}, under(256e6))


def checkpoint_peaks(checkpointer: str, rows: int) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as folder:
        saving = in_new_process(_save, folder, checkpointer, rows)
        return {"save": saving, "load": in_new_process(_load, folder, rows)}


def _save(folder: str, checkpointer: str, rows: int) -> int:
    buffer = state.our_buffer(state.make_rows(BLOCK), capacity=rows)
    before = resident_bytes()
    buffer.save(folder, checkpointer)
    return peak_bytes() - before


def _load(folder: str, rows: int) -> int:
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": rows})
    before = resident_bytes()
    buffer.load(folder)
    schema = buffer.storage.schema
    fields = sum(field.row_bytes for field in schema.fields.values()) if schema else 0
    marks: int = sum(array.nbytes for array in buffer.storage.ledger.marks.values())
    return peak_bytes() - before - (rows * fields + marks)


def held_bytes(sampler: Any, rows: int) -> int:
    """Of a full buffer that has been sampled, once a throwaway one has loaded all the code."""
    block = state.make_rows(BLOCK)
    state.our_buffer(block, capacity=state.EPISODE, sampler=sampler).sample()
    before = resident_bytes()
    buffer = state.our_buffer(block, capacity=rows, sampler=sampler)
    buffer.sample()
    return resident_bytes() - before
