"""Saving and loading, in the system's temporary folder."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torchrl.data

import replaystore as rs
from benchmarks import state
from benchmarks.harness import Row, best_times, cost, speedup, verdict


def run() -> Iterator[Row]:
    rows = state.make_rows()
    ours = state.our_buffer(rows)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from _saving(ours, rows, folder)
        yield from _sizes(ours, rows, folder)
        yield from _against_torchrl(ours, rows, folder, "native", save_goal=None, load_goal=1)
        yield from _against_torchrl(ours, rows, folder, "h5", save_goal=4, load_goal=10)


def _empty(folder: Path) -> None:
    shutil.rmtree(folder)
    (folder / "peer").mkdir(parents=True)
    os.sync()


def _saving(ours: rs.ReplayBuffer, rows: Any, folder: Path) -> Iterator[Row]:
    columns = [column.contiguous().numpy() for column in rows.values(True, True)]
    blocked = []

    def raw() -> None:
        with (folder / "raw").open("wb") as file:
            file.writelines(columns)
            file.flush()
            os.fsync(file.fileno())

    def background() -> None:
        start = time.perf_counter()
        future = ours.save(folder / "run", wait=False)
        blocked.append(time.perf_counter() - start)
        future.result()

    contenders = {"ours": lambda: ours.save(folder / "run"), "raw": raw, "background": background}
    times = best_times(contenders, repeats=7, between=lambda: _empty(folder))
    yield cost("`native`: synced save", times["ours"], "raw write and sync", times["raw"], 1.3)
    yield cost(
        "`native`: caller blocked by `wait=False`", min(blocked), "a save", times["ours"], 0.1
    )


def _sizes(ours: rs.ReplayBuffer, rows: Any, folder: Path) -> Iterator[Row]:
    for name in ("native", "flat"):
        ours.save(folder / name, name)
    plain, flat = (rs.inspect(folder / name).size for name in ("native", "flat"))
    yield _share("`flat`: size, bookkeeping included", flat, plain, 0.62)
    scattered = ours.rng.choice(len(rows), len(rows) // 100, replace=False)
    ours[scattered] = rows[scattered]
    ours.save(folder / "native")
    manifest = (folder / "native" / "manifest.json").stat().st_size
    written = rs.inspect(folder / "native").size - plain + manifest
    yield _share("`native`: written after assigning a random 1%", written, plain, 0.05)


def _share(work: str, size: int, full: int, limit: float) -> Row:
    goal = verdict(f"at most {limit:.0%}", size / full <= limit)
    return Row(
        work, f"{size / 1e6:.1f} MB", f"a full save {full / 1e6:.1f} MB", f"{size / full:.1%}", goal
    )


def _against_torchrl(
    ours: rs.ReplayBuffer,
    rows: Any,
    folder: Path,
    name: str,
    save_goal: float | None,
    load_goal: float,
) -> Iterator[Row]:
    def new_peer() -> Any:
        buffer = torchrl.data.ReplayBuffer(storage=torchrl.data.LazyTensorStorage(len(rows)))
        if name == "h5":
            buffer.storage.checkpointer = torchrl.data.H5StorageCheckpointer()
        return buffer

    peer = new_peer()
    peer.extend(rows)
    savers: dict[str, Callable[[], object]] = {
        "ours": lambda: ours.save(folder / "ours", name),
        "peer": lambda: peer.dumps(folder / "peer"),
    }
    repeats = 3 if name == "h5" else 7
    times = best_times(savers, repeats=repeats, between=lambda: _empty(folder))
    yield speedup(f"`{name}`: save", times["ours"], "TorchRL, unsynced,", times["peer"], save_goal)
    savers["ours"]()

    times = best_times(
        {
            "ours": lambda: rs.load(folder / "ours"),
            "peer": lambda: new_peer().loads(folder / "peer"),
        },
        repeats=repeats,
    )
    yield speedup(f"`{name}`: load", times["ours"], "TorchRL", times["peer"], load_goal)
