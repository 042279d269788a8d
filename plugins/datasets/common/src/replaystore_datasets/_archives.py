"""Reads tar archives and pickles from strangers."""

import codecs
import pickle
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

import numpy as np
from numpy._core import multiarray, numeric

import replaystore as rs
from replaystore_datasets._reading import reading


def _latin1(text: str, encoding: str) -> bytes:
    """Protocol 2 spells bytes as text to be encoded. Any other codec's name is an import."""
    if encoding != "latin1":
        raise ValueError(f"the pickle asks for the codec {encoding!r:.40}")
    return codecs.encode(text, "latin1")


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("_codecs", "encode"): _latin1,
    **{
        (f"numpy.{core}.{module.__name__.rpartition('.')[2]}", name): getattr(module, name)
        for core in ("core", "_core")
        for module, name in (
            (multiarray, "_reconstruct"),
            (multiarray, "scalar"),
            (numeric, "_frombuffer"),
        )
    },
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(
                f"it names {module}.{name}, but only NumPy arrays and built-in values are allowed"
            )
        return _ALLOWED[module, name]


def load_pickle(file: IO[bytes], name: object) -> Any:
    """Unpickle built-in values and NumPy arrays, and nothing else. `name` is for errors."""
    with reading(name):
        return _Unpickler(file).load()


def tar_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Each file of a tar archive, compressed or not, in one pass and without extracting it."""
    with reading(path), tarfile.open(path, "r|*", tarinfo=_StrictHeader) as archive:
        for member in archive:
            spellings = PurePosixPath(member.name), PureWindowsPath(member.name)
            if any(name.anchor or ".." in name.parts for name in spellings):
                raise rs.CorruptionError(
                    f"In {path}, the path {member.name!r:.200} leaves the archive's folder."
                )
            if member.isfile() and (file := archive.extractfile(member)):
                yield member.name, file
            elif not member.isdir():
                raise rs.CorruptionError(f"In {path}, {member.name!r:.200} is a link or a device.")


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the archive's end, and drops the rest."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # The zero block that ends an archive.
                raise
            raise ValueError(f"it is not a whole tar archive ({error})") from None
