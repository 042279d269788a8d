"""Resident memory for each Atari transition. It needs Linux.

`python -m benchmarks.pixel_memory GAME ROWS` fills one `frames` storage of any size.
"""

import sys
from collections.abc import Iterator
from itertools import islice

from benchmarks import atari, pixels
from benchmarks.harness import Row, in_new_process, megabytes, verdict

FRAMES_ROWS, LIST_ROWS, LAPS = 20_000, 5_000, 5


def run() -> Iterator[Row]:
    for game in atari.GAMES:
        laps = in_new_process(bytes_per_row, game, "frames", FRAMES_ROWS, LAPS)
        shown = ", ".join(f"{lap:,.0f}" for lap in laps)
        goal = verdict("at most 1,000", max(laps) <= 1000)
        yield Row(f"{game}: `frames`, after each of {LAPS} laps", f"{shown} B", target=goal)
        (ours,) = in_new_process(bytes_per_row, game, "compressed", LIST_ROWS, 1)
        # TorchRL compresses only top-level keys, so flattening them helps it.
        for storage, label in (("peer", "compressed list"), ("flat peer", "with flattened keys")):
            (peer,) = in_new_process(bytes_per_row, game, storage, LIST_ROWS, 1)
            goal = verdict("at least 10x", peer / ours >= 10) if storage == "peer" else ""
            sizes = f"{ours:,.0f} B", f"TorchRL {label} {peer:,.0f} B", f"{peer / ours:.1f}x"
            yield Row(f"{game}: `compressed`", *sizes, goal)


def bytes_per_row(game: str, storage: str, rows: int, laps: int) -> list[float]:
    """The growth of this process, once a throwaway buffer has loaded all the code."""
    steps = (step.flatten_keys() if storage == "flat peer" else step for step in atari.play(game))
    results: list[float] = []
    for capacity, count in ((50, 1), (rows, laps)):
        before = megabytes("VmRSS")
        buffer = (
            pixels.compressed_list(capacity)
            if "peer" in storage
            else pixels.ours(storage, capacity)
        )
        results.clear()
        for _ in range(count):
            for step in islice(steps, max(capacity, 500)):
                buffer.add(step)
            results.append((megabytes("VmRSS") - before) * 1e6 / rows)
    return results


if __name__ == "__main__":
    (size,) = bytes_per_row(sys.argv[1], "frames", int(sys.argv[2]), 1)
    print(f"{sys.argv[1]}: {size:,.0f} bytes a transition")
