"""Rows in memory-mapped files. Use it as `replaystore.make_storage("memmap", ...)`."""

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
        )
    ]
