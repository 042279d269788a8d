"""Rows in memory-mapped files: the storage and the checkpointer that are named "memmap"."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    return [
        rs.Entry(
            "storage",
            "memmap",
            "replaystore_memmap._storage:MemmapStorage",
            "Files on disk that survive a kill and are shared between processes",
        ),
        rs.Entry(
            "checkpointer",
            "memmap",
            "replaystore_memmap._checkpointer:MemmapCheckpointer",
            "A folder that TensorDict.load_memmap opens",
        ),
    ]
