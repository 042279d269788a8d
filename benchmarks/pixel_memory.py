"""Resident memory for each Atari transition. It needs Linux.

`python -m benchmarks.pixel_memory GAME ROWS` fills one `frames` storage of any size, straight
from the emulator.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from benchmarks import atari
from benchmarks.harness import in_new_process, resident_bytes, scaled, two_at_once
from benchmarks.pixel_buffers import BUILDERS, COMPRESSED, FLAT_LIST, FRAMES, LIST
from benchmarks.results import CPPRB, OURS, SB3, Result, at_least, size, under

RING, LIST_ROWS, LAPS = atari.RECORDED, scaled(5_000, 10), 5
_ROWS_AND_LAPS = {
    FRAMES: (RING, LAPS),
    **dict.fromkeys([CPPRB, SB3], (RING, 1)),
    **dict.fromkeys([COMPRESSED, LIST, FLAT_LIST], (LIST_ROWS, 1)),
}


def run() -> Iterator[Result]:
    atari.record_games()
    for game in atari.GAMES:
        jobs = [(held_bytes, game, name, *sizes) for name, sizes in _ROWS_AND_LAPS.items()]
        laps = {
            name: [held / _ROWS_AND_LAPS[name][0] for held in readings]
            for name, readings in zip(
                _ROWS_AND_LAPS, two_at_once(in_new_process, jobs), strict=True
            )
        }
        sizes = {OURS: max(laps[FRAMES]), CPPRB: laps[CPPRB][0], SB3: laps[SB3][0]}
        sizes["after one lap"] = laps[FRAMES][0]
        yield size(f"{game}, {FRAMES}: bytes a row, the most in {LAPS} laps", sizes, under(1000))
        sizes = {OURS: laps[COMPRESSED][0], LIST: laps[LIST][0], FLAT_LIST: laps[FLAT_LIST][0]}
        yield size(f"{game}, {COMPRESSED}: bytes a row", sizes, at_least(10, LIST))


def held_bytes(
    game: str, name: str, rows: int, laps: int = 1, screens: Callable[[str], Any] = atari.replay
) -> list[int]:
    """The growth of this process after each lap, once a throwaway buffer has loaded the code."""
    steps = atari.transitions(screens(game))
    for capacity, count in ((50, 1), (rows, laps)):
        before, readings = resident_bytes(), []
        buffer = BUILDERS[name](capacity)
        for _ in range(count):
            for step in islice(steps, max(capacity, 500)):
                buffer.add(buffer.prepare(step))
            readings.append(resident_bytes() - before)
    return readings


if __name__ == "__main__":
    (held,) = held_bytes(sys.argv[1], FRAMES, int(sys.argv[2]), 1, atari.emulate)
    print(f"{sys.argv[1]}: {held / int(sys.argv[2]):,.0f} bytes a transition")
