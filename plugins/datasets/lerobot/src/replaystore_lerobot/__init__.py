"""The `lerobot` dataset source."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = f"{__name__}._source:LeRobot"
    return [rs.Entry("dataset", "lerobot", target, "LeRobot datasets")]
