"""Saving and loading, in the system's temporary folder."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torchrl.data
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl

import replaystore as rs
from benchmarks import bare, peers, state
from benchmarks.bare import Call
from benchmarks.harness import take_turns
from benchmarks.results import (
    BARE,
    CPPRB,
    OURS,
    SB3,
    TORCHRL,
    Figures,
    Result,
    at_least,
    at_most,
    seconds,
    size,
)

BACKGROUND, FULL = "background", "a full save"


def run() -> Iterator[Result]:
    rows = state.make_rows()
    ours = state.our_buffer(rows)
    for measure in (_native, _h5, _sizes):
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(ours, rows, Path(folder))


def time_saves(savers: Mapping[str, Call], folder: Path, repeats: int) -> Figures:
    """Each saves to a new place in the folder, with nothing else waiting to reach the disk.

    Afterwards every one's files are there to load.
    """

    def empty() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        os.sync()

    times = take_turns(savers, repeats=repeats, between=empty, slow=[CPPRB])
    empty()
    for name, save in savers.items():
        if name != CPPRB:
            save()
    os.sync()
    return times


def _empty_torchrl(rows: Any, h5: bool = False) -> Any:
    buffer = torchrl.data.ReplayBuffer(storage=torchrl.data.LazyTensorStorage(len(rows)))
    if h5:
        buffer.storage.checkpointer = torchrl.data.H5StorageCheckpointer()
    return buffer


def _native(ours: rs.ReplayBuffer, rows: Any, folder: Path) -> Iterator[Result]:
    columns, blocked = state.ten_fields(rows), []
    torchrl, cpprb, sb3 = _empty_torchrl(rows), peers.cpprb_buffer(rows), peers.sb3_buffer(rows)
    torchrl.extend(rows)
    # cpprb compresses for seconds, so it saves once, and outside the folder that is emptied.
    archive, folder = folder / "cpprb.npz", folder / "others"

    def background() -> None:
        start = time.perf_counter()
        future = ours.save(folder / BACKGROUND, wait=False)
        blocked.append(time.perf_counter() - start)
        future.result()

    savers: dict[str, Call] = {
        OURS: lambda: ours.save(folder / OURS),
        TORCHRL: lambda: torchrl.dumps(folder / TORCHRL),
        CPPRB: lambda: cpprb.save_transitions(archive, safe=False),
        SB3: lambda: save_to_pkl(folder / "sb3.pkl", sb3),
        BARE: lambda: bare.write_and_sync(columns, folder / "bare"),
        BACKGROUND: background,
    }
    times = dict(time_saves(savers, folder, repeats=7))
    waits = {OURS: blocked[: len(times.pop(BACKGROUND))], "a save": times[OURS]}
    yield seconds("`native`: save, synced where the peers are not", times, at_most(1.3, BARE))
    yield seconds("`native`: caller blocked by `wait=False`", waits, at_most(0.1, "a save"))
    loaders: dict[str, Call] = {
        OURS: lambda: rs.load(folder / OURS),
        TORCHRL: lambda: _empty_torchrl(rows).loads(folder / TORCHRL),
        CPPRB: lambda: peers.empty_cpprb(rows).load_transitions(archive),
        SB3: lambda: load_from_pkl(folder / "sb3.pkl"),
        BARE: lambda: np.fromfile(folder / "bare", np.uint8),
    }
    times = take_turns(loaders, repeats=7, slow=[CPPRB])
    yield seconds("`native`: load", times, at_least(1, TORCHRL))


def _h5(ours: rs.ReplayBuffer, rows: Any, folder: Path) -> Iterator[Result]:
    peer = _empty_torchrl(rows, h5=True)
    peer.extend(rows)
    savers: dict[str, Call] = {
        OURS: lambda: ours.save(folder / OURS, "h5"),
        TORCHRL: lambda: peer.dumps(folder / TORCHRL),
    }
    yield seconds("`h5`: save", time_saves(savers, folder, repeats=3), at_least(4, TORCHRL))
    loaders: dict[str, Call] = {
        OURS: lambda: rs.load(folder / OURS),
        TORCHRL: lambda: _empty_torchrl(rows, h5=True).loads(folder / TORCHRL),
    }
    times = take_turns(loaders, repeats=3, slow=[TORCHRL])
    yield seconds("`h5`: load", times, at_least(10, TORCHRL))


def _sizes(ours: rs.ReplayBuffer, rows: Any, folder: Path) -> Iterator[Result]:
    for name in ("native", "flat"):
        ours.save(folder / name, name)
    plain, flat = (rs.inspect(folder / name).size for name in ("native", "flat"))
    yield size("`flat`: size, bookkeeping included", {OURS: flat, FULL: plain}, at_most(0.62, FULL))
    scattered = ours.rng.choice(len(rows), len(rows) // 100, replace=False)
    ours[scattered] = rows[scattered]
    ours.save(folder / "native")
    manifest = (folder / "native" / "manifest.json").stat().st_size
    sizes = {OURS: rs.inspect(folder / "native").size - plain + manifest, FULL: plain}
    yield size("`native`: written after assigning a random 1%", sizes, at_most(0.05, FULL))
