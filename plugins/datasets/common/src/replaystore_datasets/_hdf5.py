"""Walks an open HDF5 file. It does not import h5py, which only some sources install."""

from typing import Any


def hdf5_arrays(group: Any) -> dict[str, Any]:
    """The arrays at any depth of an h5py group, by their "/"-joined names.

    Raises ValueError for one whose values are not in the file, where HDF5 would fill in zeros.
    """
    found: dict[str, Any] = {}
    for key in group:
        if hasattr(group.get(key, getlink=True), "filename"):
            raise ValueError(f"{key} is a link to another file")
        if hasattr(member := group[key], "keys"):
            found |= {f"{key}/{name}": array for name, array in hdf5_arrays(member).items()}
        elif hasattr(member, "shape"):
            sources = member.virtual_sources() if member.is_virtual else []
            if member.external or any(
                source.file_name != "." or source.dset_name not in group.file for source in sources
            ):
                raise ValueError(f"{key} keeps its values in another file")
            found[key] = member
    return found
