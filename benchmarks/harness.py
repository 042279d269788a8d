"""Times contenders in turns, and prints the results as a Markdown table."""

import multiprocessing
import os
import platform
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib import metadata
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

QUICK = bool(os.environ.get("REPLAYSTORE_BENCH_QUICK"))  # New processes inherit it.


def scaled(count: int, shrink: int = 50) -> int:
    return count // shrink if QUICK else count


class Row(NamedTuple):
    work: str
    ours: str
    peer: str = ""
    ratio: str = ""
    target: str = ""


def best_times(
    contenders: Mapping[str, Callable[[], object]],
    calls: int = 1,
    repeats: int = 15,
    between: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """Seconds a call, at best. Taking turns spreads any disturbance over all contenders."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(repeats):
        for name, call in contenders.items():
            between()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
    return best


def take_turns(
    contenders: Mapping[str, Callable[[], object]],
    calls: int = 1,
    repeats: int = 15,
    between: Callable[[], object] = lambda: None,
    slow: Collection[str] = (),
) -> dict[str, list[float]]:
    """Seconds a call, in each repeat. Taking turns spreads any disturbance over all contenders.

    Those named in `slow` take seconds a call, and sit out all but the first repeat.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    if calls > 1:  # So that work done once, on the first call, does not widen the spread.
        for call in contenders.values():
            call()
    calls = max(1, scaled(calls, 10))
    for repeat in range(2 if QUICK else repeats):
        for name, call in contenders.items():
            if repeat and name in slow:
                continue
            between()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            times[name].append((time.perf_counter() - start) / calls)
    return times


def feeding(write: Callable[[Any], object], items: Iterable[Any]) -> Callable[[], object]:
    """Writes the next item at each call, and then starts again."""
    source = cycle(items)
    return lambda: write(next(source))


def megabytes(entry: str) -> float:
    (kilobytes,) = re.findall(rf"{entry}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6


def in_new_process(measure: Callable[..., Any], *arguments: Any) -> Any:
    """So that no earlier peak, and no memory freed before, hides what is measured."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure, arguments)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs" if seconds < 5e-3 else f"{seconds * 1e3:,.0f} ms"


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def speedup(work: str, ours: float, peer: str, theirs: float, target: float | None = None) -> Row:
    goal = verdict(f"at least {target:g}x", theirs / ours >= target) if target else ""
    return Row(work, duration(ours), f"{peer} {duration(theirs)}", f"{theirs / ours:.1f}x", goal)


def cost(work: str, ours: float, base: str, theirs: float, limit: float) -> Row:
    goal = verdict(f"at most {limit:g}", ours / theirs <= limit)
    return Row(
        work, duration(ours), f"{base} {duration(theirs)}", f"{ours / theirs:.2f} of it", goal
    )


def print_table(rows: Iterable[Row]) -> None:
    print("| Work | replaystore | Against | Ratio | Target |\n|---|---|---|---|---|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def describe_machine() -> str:
    versions = [f"{n} {metadata.version(n)}" for n in ("torch", "numpy", "torchrl", "cpprb")]
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    return ", ".join([system, f"Python {platform.python_version()}", *versions])
