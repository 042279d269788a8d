"""Uniform sampling and adding, on full buffers."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from typing import Any

from benchmarks import state
from benchmarks.harness import Row, best_times, speedup


def run() -> Iterator[Row]:
    rows = state.make_rows()
    steps = state.episodes_of([*rows[: state.EPISODE]])
    blocks = state.episodes_of(rows[: 8 * state.EPISODE].split(64))
    for storage in ("tensor", "memmap"):
        fastest = storage == "tensor"
        buffers = {
            "ours": state.our_buffer(rows, storage),
            "TorchRL": state.torchrl_buffer(rows, storage),
        }
        samplers = {name: buffer.sample for name, buffer in buffers.items()}
        if fastest:
            samplers["cpprb"] = partial(state.cpprb_buffer(rows).sample, state.BATCH)
        times = best_times(samplers, calls=500)
        work = f"`{storage}`: sample {state.BATCH}"
        yield speedup(work, times["ours"], "TorchRL", times["TorchRL"], 3.5 if fastest else 2.5)
        if fastest:
            yield speedup(work, times["ours"], "cpprb", times["cpprb"], 1.5)
        for work, method, items in (
            ("add one step", "add", steps),
            ("extend by 64", "extend", blocks),
        ):
            writers = {name: _feeder(getattr(b, method), items) for name, b in buffers.items()}
            times = best_times(writers, calls=1000)
            yield speedup(f"`{storage}`: {work}", times["ours"], "TorchRL", times["TorchRL"], 3)
        buffers["ours"].close()


def _feeder(write: Any, items: list[Any]) -> Any:
    source = cycle(items)
    return lambda: write(next(source))
