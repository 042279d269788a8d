"""Runs suites, each in a new process, so that none inherits another's memory or its crash."""

import importlib
import logging
import os
import platform
import re
import time
import traceback
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from benchmarks import tables
from benchmarks.harness import in_new_process
from benchmarks.results import Result


def run(names: Iterable[str]) -> Iterator[tuple[str, list[Result]]]:
    """Prints each suite's table as it fills. Those that fail print why, and are left out."""
    for name in names:
        print(f"\n## {name}\n\n{tables.table(tables.HEADINGS, [])}", flush=True)
        start = time.perf_counter()
        try:
            results = in_new_process(_measure, name)
        except Exception:
            traceback.print_exc()
        else:
            yield name, results
        print(f"\n{name} took {time.perf_counter() - start:.0f} s.", flush=True)


def _measure(name: str) -> list[Result]:
    import torch

    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    results = []
    for result in importlib.import_module(f"benchmarks.{name}").run():
        print(*map(tables.line, tables.rows(result)), sep="\n", flush=True)
        results.append(result)
    return results


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    system = f"{os.cpu_count()} cores of {models[0] if models else platform.machine()}"
    packages = ("torch", "numpy", "torchrl", "cpprb", "stable-baselines3")
    versions = [f"{name} {metadata.version(name)}" for name in packages]
    return ", ".join([system, platform.system(), f"Python {platform.python_version()}", *versions])
