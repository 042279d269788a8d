"""The `minari` dataset source."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = f"{__name__}._source:Minari"
    return [rs.Entry("dataset", "minari", target, "Minari datasets")]
