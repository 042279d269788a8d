"""Finds the pixels among the fields, and turns their values into images."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

import replaystore as rs
from replaystore_plot._report import Array

_LEAST_SIDE = 16
_PIXEL_WORDS = ("pixel", "image", "frame", "rgb", "camera", "depth")
_RAGGED_SIDE = 1 << 30


def frame_axes(shape: Sequence[int | None]) -> tuple[int, int] | None:
    """The axis of the height, which the width follows, and the shorter of those two sides."""
    sizes = [_RAGGED_SIDE if size is None else size for size in shape]
    sides = [(min(sizes[axis : axis + 2]), axis) for axis in range(len(sizes) - 1)]
    return max(sides)[::-1] if sides else None


def find_pixels(fields: Mapping[str, rs.Field]) -> str | None:
    """The first field that looks like images, at the root if one there does."""
    found: list[tuple[bool, bool, int, str]] = []
    for name, field in fields.items():
        if (axes := frame_axes(field.shape)) is None or axes[1] < _LEAST_SIDE or 0 in field.shape:
            continue
        height, width = field.shape[axes[0] : axes[0] + 2]
        named = any(word in name.lower() for word in _PIXEL_WORDS)
        # A table of floats is more often features than a picture.
        square = height == width and height is not None and height >= 2 * _LEAST_SIDE
        if named or square or field.dtype == "uint8":
            found.append((name.startswith("next/"), not named, len(found), name))
    return min(found)[-1] if found else None


def to_images(rows: list[Array]) -> tuple[list[Array], list[str]]:
    """An image of each of some consecutive rows, and notes on how it was made."""
    images, notes = _choose_channels([_channels_last(row) for row in rows])
    values = np.concatenate([image[np.isfinite(image)] for image in images])
    low, high = (values.min(), values.max()) if values.size else (0, 1)
    if low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and 32 <= high <= 255:
        low, high = 0, 255
    else:
        notes.append(f"black is {low:.4g} and white is {high:.4g}")
    with np.errstate(all="ignore"):
        scaled = [(image - low) / (high - low or 1) for image in images]
    return [np.nan_to_num(image).clip(0, 1) for image in scaled], notes


def _channels_last(row: Array) -> Array:
    """[height, width, channels], in which the colours of one frame are neighbours."""
    axes = frame_axes(row.shape)
    if axes is None or not row.size:
        return np.zeros((1, 1, 1))
    row = np.moveaxis(row, (axes[0], axes[0] + 1), (0, 1))
    if colours := [axis for axis in range(2, row.ndim) if row.shape[axis] == 3]:
        row = np.moveaxis(row, colours[-1], -1)
    return row.reshape(*row.shape[:2], -1)


def _choose_channels(rows: list[Array]) -> tuple[list[Array], list[str]]:
    count = rows[0].shape[2]
    if count == 1 or any(row.shape[2] != count for row in rows):
        return [row[..., -1] for row in rows], []
    # The shape cannot tell three colours from three frames, but a stack slides from row to row.
    for depth in (1, 3):
        for order, newest in ((rows, count - depth), (rows[::-1], 0)):
            if count > depth and count % depth == 0 and _slides(order, depth):
                channels = slice(newest, newest + 3) if depth == 3 else newest
                note = f"the newest frame of each stack of {count // depth}"
                return [row[..., channels] for row in rows], [note]
    opaque = count == 4 and all(np.ptp(r[..., 3]) == 0 and r[0, 0, 3] in (1, 255) for r in rows)
    if count == 3 or opaque:
        return [row[..., :3] for row in rows], []
    if count % 3 == 0:
        return [row[..., -3:] for row in rows], [f"the last 3 of {count} channels, as RGB"]
    return [row[..., -1] for row in rows], [f"the last of {count} channels"]


def _slides(rows: list[Array], depth: int) -> bool:
    slid = all(np.array_equal(old[..., depth:], new[..., :-depth]) for old, new in pairwise(rows))
    return slid and any(not np.array_equal(rows[0], row) for row in rows[1:])
