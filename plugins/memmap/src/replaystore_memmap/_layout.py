"""Where each field goes in the folder layout that `TensorDict.load_memmap` reads."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import replaystore as rs
from replaystore.formats import checksum

META = "meta.json"
# Keys that describe the folder in its meta.json, and the name of that file itself.
_RESERVED = {"shape", "device", "_type", "_class", "_names", "_format_version", META}
_UNSAFE = re.compile(r'[/<>:"|?*\\ %\x00-\x1f\x7f]')
_MAX_NAME_BYTES = 200


class Layout(NamedTuple):
    """Relative paths: each field's data file, and each meta.json with its content."""

    data: dict[str, str]
    meta: dict[str, bytes]


def plan_layout(
    paths: Mapping[str, tuple[str | int, ...]], fields: Mapping[str, rs.Field], rows: int
) -> Layout:
    """Lay out fixed-shape `fields` of `rows` rows, each under the keys that `paths` gives it."""
    tree: dict[Any, Any] = {}
    for name in fields:
        *parents, key = paths[name] or (name,)
        level = tree
        for parent in parents:
            level = level.setdefault(parent, {})
        level[key] = name
    layout = Layout({}, {})
    _plan_folder(tree, "", fields, rows, layout)
    return layout


def _plan_folder(
    tree: dict[Any, Any], prefix: str, fields: Mapping[str, rs.Field], rows: int, layout: Layout
) -> None:
    meta: dict[str, Any] = {}
    for key, entry in zip(_visible_keys([str(key) for key in tree]), tree.values(), strict=True):
        stem = prefix + _file_name(key)
        if isinstance(entry, dict):
            meta[key] = {"type": "TensorDict"}
            _plan_folder(entry, f"{stem}/", fields, rows, layout)
        else:
            field = fields[entry]
            shape = [rows, *field.column_shape]
            meta[key] = {"device": "cpu", "shape": shape, "dtype": f"torch.{field.dtype}"}
            layout.data[entry] = f"{stem}.memmap"
    meta |= {"shape": [rows], "device": "cpu", "_type": "<class 'tensordict._td.TensorDict'>"}
    layout.meta[prefix + META] = json.dumps(meta).encode()


def _visible_keys(keys: list[str]) -> list[str]:
    """Append "_" to a key that the layout reserves, or that a file system could confuse."""
    visible: list[str] = []
    taken: set[str] = set()
    for key in keys:
        name = key
        if re.search(r"[\ud800-\udfff]", key) or len(_file_name(key).encode()) > _MAX_NAME_BYTES:
            start = re.sub(r"[^A-Za-z0-9_]", "_", key[:40])
            name = f"{start}_{checksum(key.encode(errors='surrogatepass'))}"
        while (
            name.casefold() in _RESERVED | taken
            or name.casefold().endswith((".memmap", ".replaystore"))
            or (name != key and name in keys)
        ):
            name += "_"
        taken.add(name.casefold())
        visible.append(name)
    return visible


def _file_name(key: str) -> str:
    if key in ("", ".", ".."):
        return "%2E" * len(key) or "%"
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", key)
