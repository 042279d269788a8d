"""Converting, opening and sampling offline datasets. The memory row needs Linux."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import replaystore as rs
from benchmarks import state
from benchmarks.harness import Row, best_times, cost, duration, in_new_process, megabytes, verdict

PIXEL_EPISODES, LIMIT_MB = 400, 512  # Of 501 frames of 84x84x3, which is 4.2 GB.


def run() -> Iterator[Row]:
    rows = state.make_rows()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for compression in (None, "gzip"):
            _write_d4rl(folder / "d4rl.hdf5", rows, compression)
            yield from _converting(folder, compression)
        options: dict[str, Any] = {"path": folder / "d4rl.hdf5", "root": folder / "cache"}
        data = rs.load_dataset("d4rl", **options, batch_size=state.BATCH)
        opening = best_times({"": lambda: rs.load_dataset("d4rl", **options)})[""]
        goal = verdict("under 50 ms", opening < 0.05)
        yield Row("open 1,000,000 cached rows", duration(opening), target=goal)
        first = in_new_process(_first_opening, options)
        yield Row("the same, a process's first, with the plugins' imports", duration(first))
        times = best_times(
            {"ours": data.sample, "memmap": state.our_buffer(rows, "memmap").sample}, 500
        )
        yield cost(f"sample {state.BATCH}", times["ours"], "`memmap` storage", times["memmap"], 1)
    with tempfile.TemporaryDirectory() as name:
        _write_pixels(Path(name, "pixels.hdf5"))
        extra = in_new_process(_converting_pixels, Path(name))
        goal = verdict(f"under {LIMIT_MB} MB", extra < LIMIT_MB)
        yield Row("convert 4.2 GB of V-D4RL pixels", f"{extra:.0f} MB extra", target=goal)


def _write_d4rl(path: Path, rows: Any, compression: str | None) -> None:
    columns = {
        "observations": rows["observation"],
        "next_observations": rows["next", "observation"],
        "actions": rows["action"],
        "rewards": rows["next", "reward"][:, 0],
        "terminals": rows["next", "terminated"][:, 0],
        "timeouts": rows["next", "truncated"][:, 0],
    }
    with h5py.File(path, "w") as file:
        for name, column in columns.items():
            file.create_dataset(name, data=column.numpy(), compression=compression)


def _converting(folder: Path, compression: str | None) -> Iterator[Row]:
    def empty() -> None:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        (folder / "cache").mkdir()
        os.sync()

    def raw() -> None:
        with h5py.File(folder / "d4rl.hdf5") as file:
            for name, column in file.items():
                column[:].tofile(folder / "cache" / name)

    def ours() -> None:
        rs.load_dataset("d4rl", path=folder / "d4rl.hdf5", root=folder / "cache")

    def synced() -> None:
        raw()
        os.sync()

    contenders = {"raw": raw, "synced": synced, "ours": ours}
    times = best_times(contenders, repeats=5, between=empty)
    kind = "gzip, as D4RL's are" if compression else "uncompressed"
    for name, label in (("raw", "h5py and an unsynced write"), ("synced", "the same, synced")):
        yield cost(f"convert 1,000,000 rows, {kind}", times["ours"], label, times[name], 2)


def _first_opening(options: dict[str, Any]) -> float:
    rs.ReplayBuffer("list")  # Which imports torch and core.
    start = time.perf_counter()
    rs.load_dataset("d4rl", **options)
    return time.perf_counter() - start


def _write_pixels(path: Path) -> None:
    count = 501 * PIXEL_EPISODES
    episode = np.random.default_rng(0).integers(0, 256, (501, 3, 84, 84), np.uint8)
    with h5py.File(path, "w") as file:
        frames = file.create_dataset("observation", (count, 3, 84, 84), np.uint8)
        for start in range(0, count, 501):
            frames[start : start + 501] = episode
        file["action"], file["reward"] = np.zeros((count, 6), np.float32), np.zeros(count)
        file["discount"] = np.ones(count)
        file["step_type"] = np.tile([0, *[1] * 499, 2], PIXEL_EPISODES)


def _converting_pixels(folder: Path) -> float:
    before = megabytes("VmRSS")
    rs.load_dataset("vd4rl", path=folder / "pixels.hdf5", root=folder / "cache")
    return megabytes("VmHWM") - before
