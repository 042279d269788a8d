"""Whether rows written in one process reach the others."""

from typing import Any

import replaystore as rs
from replaystore import formats


def is_shared(storage: Any) -> bool:
    """A storage that is not `memmap` says so with `shared = True`."""
    if getattr(storage, "shared", False):
        return True
    if members := getattr(storage, "members", None):
        written = [m for m in members.values() if not getattr(m.writer, "read_only", False)]
        return all(is_shared(member.storage) for member in written)
    return formats.describe("storage", storage).type == "memmap"


def not_shared(storage: Any) -> rs.ConfigError:
    return rs.ConfigError(
        f"Rows that another process writes to this {type(storage).__name__} would stay in that "
        "process. Use the 'memmap' storage, or build the collector without replay_buffer= and "
        "extend the buffer with the batches that it yields."
    )
