"""Arranges a checkpoint's column files as the folder that `TensorDict.load_memmap` opens."""

import json
import os
import re
import unicodedata
from pathlib import Path
from urllib.parse import unquote

import replaystore as rs
from replaystore_memmap._columns import GrowingFile, Series
from replaystore_memmap._layout import META, Layout, plan_layout

_MAX_DEPTH = 32
_MAX_PATH_BYTES = 700  # S3 allows 1,024 for the whole key.
_MAX_RAGGED_VALUES = 2**31 - 1  # TensorDict counts them in an int32.
_UNKNOWN_DTYPES = re.compile(r"u?int[1-7]|float8_e5m3fnu")
_TEXT_START = (
    b'{"_type":"<class \'tensordict.tensorclass.NonTensorStack\'>",'
    b'"_class":"tensordict:NonTensorStack","stack_dim":0,"device":null,"data":['
)


def write_view(root: Path, columns: list[Series], rows: int) -> list[GrowingFile]:
    """Move the columns that can be shown into place. Return the files that only describe them."""
    shown = {series.name: series for series in columns if _tensordict_reads(series)}
    layout = _plan(shown, rows)
    meta = {name: json.loads(content) for name, content in layout.meta.items()}
    added = []
    for name, file in layout.data.items():
        series, stem = shown[name], file.removesuffix(".memmap")
        folder, slash, last = stem.rpartition("/")
        entries, key = meta[folder + slash + META], "" if last == "%" else unquote(last)
        if series.field.kind == "json":
            entries[key] = {"type": "NonTensorStack"}
            added.append(_copy_text(series.files[0].path, GrowingFile(root, f"{stem}/{META}")))
            continue
        series.files[-1].rename(file)
        if series.field.kind == "ragged":
            entries[key] |= {"shape": [rows, len(series.field.shape)], "is_nested": True}
            series.files[0].rename(f"{stem}.shape.memmap")
    for name, entries in meta.items():
        added.append(GrowingFile(root, name))
        added[-1].append(json.dumps(entries).encode())
    return added


def _tensordict_reads(series: Series) -> bool:
    """One column that `load_memmap` chokes on would keep it from opening all the others."""
    field, values = series.field, series.files[-1]
    if field.kind == "json":
        return not _uneven_lists(values.path)
    if _UNKNOWN_DTYPES.fullmatch(field.dtype):
        return False
    value_bytes = rs.Field(dtype=field.dtype).row_bytes
    return field.kind == "tensor" or values.size // value_bytes <= _MAX_RAGGED_VALUES


def _uneven_lists(path: Path) -> bool:
    """TensorDict takes lists of lists for batch dimensions, and fails if their lengths differ."""
    shapes: set[tuple[int, ...] | None] = set()
    with path.open("rb") as lines:
        for line in lines:
            if not line.startswith(b"["):
                return False
            shapes.add(_shape(json.loads(line)) if line.startswith(b"[[") else ())
    return len(shapes) > 1 or None in shapes


def _shape(value: object) -> tuple[int, ...] | None:
    if not isinstance(value, list):
        return ()
    inner, *others = set(map(_shape, value)) or {()}
    return None if others or inner is None else (len(value), *inner)


def _plan(shown: dict[str, Series], rows: int) -> Layout:
    """Leave out the columns whose names no folder could hold. They still load."""
    paths = _key_paths(list(shown))
    while True:
        layout = plan_layout(paths, {name: shown[name].field for name in paths}, rows)
        spellings: dict[str, str] = {}
        unfit = {name for name, file in layout.data.items() if not _claim(file, spellings)}
        for name, file in layout.data.items():
            shapes = _folded(file.removesuffix(".memmap") + ".shape.memmap")
            if shown[name].field.kind == "ragged" and shapes in spellings:
                unfit.add(name)
        if not unfit:
            return layout
        paths = {name: path for name, path in paths.items() if name not in unfit}


def _key_paths(names: list[str]) -> dict[str, tuple[str | int, ...]]:
    """The keys behind each column's name. A hook may invent names that form no tree."""
    paths: dict[str, tuple[str | int, ...]] = {}
    leaves: set[tuple[str, ...]] = set()
    taken: set[tuple[str, ...]] = set()
    for name in names:
        path = tuple(map(_unescape, name.split("/")))
        stems = {path[:depth] for depth in range(1, min(len(path), _MAX_DEPTH) + 1)}
        if path in stems and path not in taken and not stems & leaves:
            paths[name] = path
            leaves.add(path)
            taken |= stems
    return paths


def _unescape(part: str) -> str:
    return "" if part == "%" else re.sub("%25|%2F|%40", lambda match: unquote(match[0]), part)


def _claim(file: str, spellings: dict[str, str]) -> bool:
    """Whether any file system would accept this path, and keep it apart from the earlier ones."""
    try:
        if len(os.fsencode(file)) > _MAX_PATH_BYTES:
            return False
    except UnicodeEncodeError:
        return False
    parts = file.removesuffix(".memmap").split("/")
    places = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
    return all(spellings.setdefault(_folded(place), place) == place for place in [*places, file])


def _folded(path: str) -> str:
    return unicodedata.normalize("NFD", path).casefold()


def _copy_text(source: Path, target: GrowingFile) -> GrowingFile:
    """Turn lines of JSON into the list that a `NonTensorStack` is saved as."""
    target.append(_TEXT_START)
    with source.open("rb") as lines:
        left = source.stat().st_size - 1  # No comma follows the last value.
        while block := lines.read(min(left, 1 << 22)):
            target.append(block.replace(b"\n", b","))
            left -= len(block)
    target.append(b"]}")
    return target
