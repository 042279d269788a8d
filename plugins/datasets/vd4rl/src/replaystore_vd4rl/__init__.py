"""The `vd4rl` dataset source."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = f"{__name__}._source:Vd4rl"
    return [rs.Entry("dataset", "vd4rl", target, "V-D4RL datasets")]
