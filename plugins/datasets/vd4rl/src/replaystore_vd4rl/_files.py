"""Reads both forms of file. In each, a row holds the action and reward that led to its image."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from replaystore_datasets import hdf5_arrays, make_episode, reading

_FLAGS = ("is_first", "is_last", "is_terminal")
_FIRST, _MIDDLE, _LAST = range(3)
# h5py chose the chunks, and each spans thousands of rows. Without room for all those that a row
# touches, they would be inflated again for every episode.
_CHUNK_CACHE = {"rdcc_nbytes": 128 << 20, "rdcc_nslots": 100_003}


class _Piece(NamedTuple):
    """The rows of one episode that lie in one file."""

    path: Path
    start: int
    stop: int
    opens: bool
    closes: bool


def npz_episode(path: Path) -> dict[str, Any]:
    with reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        _require(archive, "image", "action", "reward")
        columns = dict(archive)
        pixels = columns.pop("image")
        # One published episode has a row more of flags than of data.
        flags = {key: columns.pop(key)[: len(pixels)] for key in _FLAGS if key in columns}
        _same_length({"image": pixels, **columns, **flags})
        if np.any(flags.get("is_first", [])[1:]) or np.any(flags.get("is_last", [])[:-1]):
            raise ValueError("its flags show more than one episode")
        return _episode(pixels, columns, flags.get("is_terminal"))


def hdf5_episodes(paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """The episodes of consecutive files."""
    chains = _chains([piece for path in paths for piece in _pieces(path)])
    parts = _read([piece for chain in chains for piece in chain])
    for chain in chains:
        read = [next(parts) for _ in chain]
        with reading(" and ".join(str(piece.path) for piece in chain)):
            keys = dict.fromkeys(key for part in read for key in part)
            columns = {key: np.concatenate([part[key] for part in read]) for key in keys}
            pixels = np.ascontiguousarray(np.moveaxis(columns.pop("observation"), 1, -1))
            if len(pixels) > 1:  # A cut can leave one image on its own, which is no step.
                yield _episode(pixels, columns)


def _pieces(path: Path) -> list[_Piece]:
    with reading(path), h5py.File(path, "r") as file:
        _require(file, "observation", "action", "reward", "step_type")
        _same_length(hdf5_arrays(file))
        kinds = file["step_type"][()].reshape(len(file["step_type"]))
        if len(kinds) < 1 or not np.isin(kinds, (_FIRST, _MIDDLE, _LAST)).all():
            raise ValueError("'step_type' is empty, or has values other than 0, 1 and 2")
    cuts = np.flatnonzero((kinds[1:] == _FIRST) | (kinds[:-1] == _LAST)) + 1
    return [
        _Piece(path, start, stop, kinds[start] == _FIRST, kinds[stop - 1] == _LAST)
        for start, stop in pairwise([0, *cuts.tolist(), len(kinds)])
    ]


def _chains(pieces: Sequence[_Piece]) -> list[list[_Piece]]:
    """Group the pieces by episode."""
    chains: list[list[_Piece]] = []
    for piece in pieces:
        if chains and not piece.opens and not chains[-1][-1].closes:
            chains[-1].append(piece)
        else:
            chains.append([piece])
    usual = {piece.stop - piece.start for piece in pieces if piece.opens and piece.closes}

    def fits(chain: Sequence[_Piece]) -> bool:
        # Files are renumbered in no set order when they are split, so neighbours may be strangers.
        rows = sum(piece.stop - piece.start for piece in chain)
        whole = chain[0].opens and chain[-1].closes
        return len(usual) != 1 or (rows in usual if whole else rows < max(usual))

    return [one for chain in chains for one in ([chain] if fits(chain) else [[p] for p in chain])]


def _read(pieces: Sequence[_Piece]) -> Iterator[dict[str, Any]]:
    for path, group in groupby(pieces, lambda piece: piece.path):
        with reading(path), h5py.File(path, "r", **_CHUNK_CACHE) as file:
            columns = {key: column for key, column in file.items() if key != "step_type"}
            for piece in group:
                yield {key: column[piece.start : piece.stop] for key, column in columns.items()}


def _episode(pixels: Any, columns: Mapping[str, Any], terminal: Any = None) -> dict[str, Any]:
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[-1] != 3:
        raise ValueError(f"its images are not uint8 RGB, but {pixels.dtype} {pixels.shape[1:]}")
    # The writers differ in precision, even within a folder.
    state = {k: v.astype(np.float32) if v.dtype.kind == "f" else v for k, v in columns.items()}
    action, reward = state.pop("action"), state.pop("reward").reshape(len(pixels))
    discount = state.pop("discount", None)
    if terminal is None:
        if discount is None:
            raise ValueError("it lacks 'discount', which tells how an episode ends")
        terminal = discount == 0
    terminal = terminal.reshape(len(pixels))
    if terminal[1:-1].any():
        raise ValueError("an episode goes on after a terminal step")
    return make_episode(
        {"pixels": pixels} | ({"state": state} if state else {}),
        {"action": action[1:]},
        {"reward": reward[1:]},
        terminated=bool(terminal[-1]),
    )


def _require(file: Mapping[str, Any], *keys: str) -> None:
    if missing := [key for key in keys if key not in file]:
        raise ValueError(f"it lacks {missing}, and has {list(file)}")


def _same_length(columns: Mapping[str, Any]) -> None:
    lengths = {key: len(column) for key, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"its columns differ in length: {lengths}")
