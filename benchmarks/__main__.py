import argparse
import importlib
import logging

import torch

from benchmarks import tables
from benchmarks.harness import describe_machine

SUITES = [
    "basics",
    "sampling",
    "checkpoints",
    "memory",
    "pixels",
    "pixel_memory",
    "map",
    "datasets",
    "llm",
    "ray_shards",
]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
chosen = parser.parse_args().suites or SUITES
if unknown := set(chosen) - set(SUITES):
    parser.error(f"no such suite: {', '.join(sorted(unknown))}")

torch.set_num_threads(1)
logging.disable(logging.INFO)
print(describe_machine())
for suite in chosen:
    print(f"\n## {suite}\n")
    print(tables.table(tables.HEADINGS, []))
    for result in importlib.import_module(f"benchmarks.{suite}").run():
        print(*map(tables.line, tables.rows(result)), sep="\n", flush=True)
