"""The `d4rl` dataset source."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = f"{__name__}._source:D4rl"
    return [rs.Entry("dataset", "d4rl", target, "D4RL datasets")]
