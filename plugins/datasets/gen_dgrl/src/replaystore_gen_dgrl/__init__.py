"""The `gen_dgrl` dataset source."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = f"{__name__}._source:GenDgrl"
    return [rs.Entry("dataset", "gen_dgrl", target, "Gen-DGRL (Procgen) datasets")]
