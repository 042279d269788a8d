"""The entry point. Every replaystore process loads it, so it names the storage by a string."""

import replaystore as rs


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = "sqlite_replay.storage:SqliteStorage"
    return [rs.Entry("storage", "sqlite", target, "Rows in a temporary SQLite database")]
