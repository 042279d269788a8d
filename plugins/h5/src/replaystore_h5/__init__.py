"""HDF5 files. Use it as `buffer.save("run.h5")` or `replaystore.make_storage("h5", ...)`."""

import replaystore as rs

__all__: list[str] = []


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    return [
        rs.Entry(
            "checkpointer",
            "h5",
            "replaystore_h5._checkpointer:H5Checkpointer",
            "One HDF5 file that plain h5py reads",
        ),
        rs.Entry(
            "storage",
            "h5",
            "replaystore_h5._storage:H5Storage",
            "One HDF5 file on disk, optionally compressed",
        ),
    ]
