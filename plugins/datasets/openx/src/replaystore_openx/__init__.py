"""The `openx` dataset source."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = f"{__name__}._source:OpenX"
    return [rs.Entry("dataset", "openx", target, "Open X-Embodiment and RLDS datasets")]
