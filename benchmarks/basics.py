"""Uniform sampling and adding, on full buffers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import replaystore as rs
from benchmarks import bare, peers, state
from benchmarks.harness import feeding, take_turns
from benchmarks.results import BARE, CPPRB, OURS, SB3, TORCHRL, Result, at_least, at_most, seconds
from benchmarks.state import BATCH

BLOCK = 64
_AIMS = [at_least(5, TORCHRL), at_least(2, CPPRB)]
_SAMPLE_TARGETS = {
    "tensor": [at_least(3.5, TORCHRL), at_least(1.5, CPPRB), *_AIMS],
    "memmap": [at_least(2.5, TORCHRL)],
}


def run() -> Iterator[Result]:
    rows = state.make_rows()
    yield from _tensordicts(rows, "tensor")
    yield from _numpy_steps(rows)
    yield from _tensordicts(rows, "memmap")


def _tensordicts(rows: Any, storage: str) -> Iterator[Result]:
    """cpprb and SB3 are given NumPy, and only beside `tensor`: they share no folder of rows."""
    ours, torchrl = state.our_buffer(rows, storage), peers.torchrl_buffer(rows, storage)
    steps, blocks = state.steps(rows), state.blocks(rows, BLOCK)
    columns = state.ten_fields(rows)
    sample = {OURS: ours.sample, TORCHRL: torchrl.sample}
    add = {OURS: feeding(ours.add, steps), TORCHRL: feeding(torchrl.add, steps)}
    extend = {OURS: feeding(ours.extend, blocks), TORCHRL: feeding(torchrl.extend, blocks)}
    if storage == "tensor":
        cpprb, sb3 = peers.cpprb_buffer(rows), peers.sb3_buffer(rows)
        sample |= {CPPRB: partial(cpprb.sample, BATCH), SB3: partial(sb3.sample, BATCH)}
        arrays = [state.five_fields(block) for block in blocks]
        extend[CPPRB] = peers.cpprb_feeding(cpprb, arrays)
        extend[SB3] = peers.sb3_feeding(sb3.extend, arrays)
    times = take_turns(sample | {BARE: bare.gather(bare.pack(columns), BATCH)}, calls=500)
    yield seconds(f"`{storage}`: sample {BATCH}", times, *_SAMPLE_TARGETS[storage])
    times = take_turns(add | {BARE: bare.assign(columns)}, calls=1000)
    yield seconds(f"`{storage}`: add a TensorDict", times, at_least(3, TORCHRL))
    times = take_turns(extend | {BARE: bare.assign(columns, BLOCK)}, calls=500)
    yield seconds(f"`{storage}`: extend by {BLOCK}", times, at_least(3, TORCHRL))
    ours.close()


def _numpy_steps(rows: Any) -> Iterator[Result]:
    five = [state.five_fields(step) for step in state.steps(rows)]
    ten = [step.numpy() for step in state.steps(rows)]
    others = {
        CPPRB: peers.cpprb_feeding(peers.cpprb_buffer(rows), five),
        SB3: peers.sb3_feeding(peers.sb3_buffer(rows).add, five),
    }

    def compare(whole: Any, steps: list[Any], columns: list[Any], **options: Any) -> Any:
        ours = rs.ReplayBuffer({"type": "tensor", "capacity": len(rows)}, **options)
        ours.extend(whole)
        adders = {OURS: feeding(ours.add, steps), **others, BARE: bare.assign(columns)}
        return take_turns(adders, calls=2000)

    whole = state.five_fields(rows)
    times = compare(whole, five, list(whole.values()), done_key="done")
    yield seconds("`tensor`: add five NumPy fields", times, at_most(2, SB3))
    times = compare(rows.numpy(), ten, state.ten_fields(rows))
    yield seconds("`tensor`: add ten NumPy fields, to the peers' five", times)
