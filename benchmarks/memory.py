"""The peak memory that saving or loading 4 GB takes beyond the rows. It needs Linux."""

import multiprocessing
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import replaystore as rs
from benchmarks import state
from benchmarks.harness import Row, verdict

ROWS, LIMIT_MB = 24_000_000, 256


def run() -> Iterator[Row]:
    for name in ("native", "flat", "nested", "memmap", "h5"):
        with tempfile.TemporaryDirectory() as folder:
            for work, measure in (("save", _save), ("load", _load)):
                # A new process each, so that no earlier peak or freed memory hides this one.
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    extra = pool.apply(measure, (folder, name))
                goal = verdict(f"under {LIMIT_MB} MB", extra < LIMIT_MB)
                yield Row(f"`{name}`: {work} 4 GB", f"{extra:.0f} MB extra", target=goal)


def _megabytes(entry: str) -> float:
    (kilobytes,) = re.findall(rf"{entry}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6


def _save(folder: str, checkpointer: str) -> float:
    buffer, block = rs.ReplayBuffer({"type": "tensor", "capacity": ROWS}), state.make_rows(20_000)
    while len(buffer) < ROWS:
        buffer.extend(block)
    before = _megabytes("VmRSS")
    buffer.save(folder, checkpointer)
    return _megabytes("VmHWM") - before


def _load(folder: str, _: str) -> float:
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": ROWS})
    before = _megabytes("VmRSS")
    buffer.load(folder)
    schema = buffer.storage.schema
    fields = sum(field.row_bytes for field in schema.fields.values()) if schema else 0
    marks = sum(array.nbytes for array in buffer.storage.ledger.marks.values())
    return _megabytes("VmHWM") - before - (ROWS * fields + marks) / 1e6
