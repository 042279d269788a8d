"""Sampling and adding Atari transitions."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from benchmarks import atari, bare
from benchmarks.bare import Call
from benchmarks.harness import feeding, scaled, take_turns
from benchmarks.pixel_buffers import BUILDERS, COMPRESSED, FLAT_LIST, FRAMES, LIST, PLAIN, TENSOR
from benchmarks.results import BARE, CPPRB, OURS, SB3, Figures, Result, at_least, at_most, seconds

ROWS, CALLS, REPEATS = scaled(10_000, 20), 100, 15


def run() -> Iterator[Result]:
    atari.record_games()
    for game in atari.GAMES:
        yield from _compare(game)


def full_buffer(name: str, rows: int, steps: Iterable[Any]) -> tuple[Call, Call]:
    """Calls that sample from it, and that add the step that comes next."""
    buffer = BUILDERS[name](rows)
    prepared = map(buffer.prepare, steps)
    for step in islice(prepared, rows):
        buffer.add(step)
    return buffer.sample, feeding(buffer.add, [*islice(prepared, CALLS * REPEATS + 1)])


def _compare(game: str) -> Iterator[Result]:
    steps = [*islice(atari.transitions(atari.replay(game)), ROWS + CALLS * REPEATS + 1)]
    samplers, adders = {}, {}
    for name in BUILDERS:
        samplers[name], adders[name] = full_buffer(name, ROWS, steps)
    del samplers[FLAT_LIST], adders[LIST]  # Each is the slower of the two at that.
    frames = np.stack([step["next", "pixels"][-1].numpy() for step in steps[:ROWS]])
    both_stacks = [*range(atari.STACK), *range(1, atari.STACK + 1)]
    samplers[BARE] = bare.windows(frames, atari.BATCH, both_stacks)
    adders[BARE] = bare.assign([frames])

    times = take_turns(samplers, CALLS // 2, 11)
    for name, others, target in (
        (FRAMES, [TENSOR, CPPRB, SB3, BARE], at_least(1.5, TENSOR)),
        (PLAIN, [TENSOR, CPPRB, SB3, BARE], at_most(1.5, CPPRB)),
        (COMPRESSED, [LIST], at_least(1, LIST)),
    ):
        yield seconds(f"{game}, {name}: sample {atari.BATCH}", _pick(times, name, others), target)
    times = take_turns(adders, CALLS, REPEATS)
    for name, others in (
        (FRAMES, [FLAT_LIST, TENSOR, CPPRB, SB3, BARE]),
        (COMPRESSED, [FLAT_LIST]),
    ):
        yield seconds(f"{game}, {name}: add", _pick(times, name, others), at_least(1, FLAT_LIST))


def _pick(times: Figures, ours: str, others: list[str]) -> Figures:
    return {OURS: times[ours]} | {name: times[name] for name in others}
