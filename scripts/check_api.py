"""Compares the public API with its record in api.txt. With --update, records what is new."""

import argparse
import sys
from collections.abc import Iterable, Mapping

from api_changes import breaks, is_widened
from repository import ROOT

RECORD = ROOT / "api.txt"
HEADER = """\
# The public API. `make api` adds to it. Never remove or narrow a released line.
# A method with [arguments] is one that users write, so its arguments may not even grow.
"""


def read_record(lines: Iterable[str]) -> dict[str, str]:
    entries = (line.strip().partition("(") for line in lines if not line.startswith("#"))
    return {name: opening + rest for name, opening, rest in entries if name}


def broken(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    return [
        f"{name}: {why}."
        for name, signature in recorded.items()
        if name in current or not is_widened(name, current)
        for why in (breaks(signature, current[name]) if name in current else ["it is gone"])
    ]


def main() -> int:
    from api_surface import surface  # It imports every plugin.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true")
    update = parser.parse_args().update
    recorded = read_record(RECORD.read_text("utf-8").splitlines())
    current = {p.name: p.signature for p in surface() if p.offered or p.name in recorded}
    if problems := broken(recorded, current):
        print("These changes would break programs that work today:", *problems, sep="\n  ")
        return 1
    new = [
        name + signature for name, signature in current.items() if recorded.get(name) != signature
    ]
    if new and not update:
        print("New API is permanent. Hide these, or run `make api`:", *sorted(new), sep="\n  ")
        return 1
    if new:
        lines = sorted(f"{name}{signature}\n" for name, signature in current.items())
        RECORD.write_text(HEADER + "".join(lines), "utf-8")
    print(f"The public API has {len(current)} entries, {len(new)} of them new.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
