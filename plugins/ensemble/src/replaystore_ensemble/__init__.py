"""Several storages sampled as one. Use it as `replaystore.make_storage("ensemble", ...)`."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    target = "replaystore_ensemble._storage:EnsembleStorage"
    return [rs.Entry("storage", "ensemble", target, "Samples from several members, in a set mix")]
