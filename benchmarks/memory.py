"""The peak memory that saving or loading 4 GB takes beyond the rows. It needs Linux."""

import tempfile
from collections.abc import Iterator

import replaystore as rs
from benchmarks import state
from benchmarks.harness import Row, in_new_process, megabytes, verdict

ROWS, LIMIT_MB = 24_000_000, 256


def run() -> Iterator[Row]:
    for name in ("native", "flat", "nested", "memmap", "h5"):
        with tempfile.TemporaryDirectory() as folder:
            for work, measure in (("save", _save), ("load", _load)):
                extra = in_new_process(measure, folder, name)
                goal = verdict(f"under {LIMIT_MB} MB", extra < LIMIT_MB)
                yield Row(f"`{name}`: {work} 4 GB", f"{extra:.0f} MB extra", target=goal)


def _save(folder: str, checkpointer: str) -> float:
    buffer, block = rs.ReplayBuffer({"type": "tensor", "capacity": ROWS}), state.make_rows(20_000)
    while len(buffer) < ROWS:
        buffer.extend(block)
    before = megabytes("VmRSS")
    buffer.save(folder, checkpointer)
    return megabytes("VmHWM") - before


def _load(folder: str, _: str) -> float:
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": ROWS})
    before = megabytes("VmRSS")
    buffer.load(folder)
    schema = buffer.storage.schema
    fields = sum(field.row_bytes for field in schema.fields.values()) if schema else 0
    marks = sum(array.nbytes for array in buffer.storage.ledger.marks.values())
    return megabytes("VmHWM") - before - (ROWS * fields + marks) / 1e6
