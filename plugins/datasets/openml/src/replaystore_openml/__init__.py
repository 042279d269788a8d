"""The `openml` dataset source."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = f"{__name__}._source:OpenMl"
    return [rs.Entry("dataset", "openml", target, "OpenML and local tables")]
