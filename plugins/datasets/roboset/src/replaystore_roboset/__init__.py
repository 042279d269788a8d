"""The `roboset` dataset source."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = f"{__name__}._source:RoboSet"
    return [rs.Entry("dataset", "roboset", target, "RoboSet datasets")]
