"""Reads `features.json`, in its protobuf form and in the older one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_DTYPE = re.compile(r"bool|string|u?int(8|16|32|64)|float(16|32|64)")
_KINDS = {
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "Text": "text",
    "ClassLabel": "classLabel",
}


@dataclass(frozen=True)
class Feature:
    """A leaf. `lengths` are those of the sequences around it, and None is a size that varies."""

    name: str
    kind: str
    lengths: tuple[int | None, ...]
    dtype: str
    shape: tuple[int | None, ...] = ()
    encoding: str = "none"


def parse_features(document: Any) -> list[Feature]:
    found = sorted(_leaves(document, "", ()), key=lambda feature: feature.name)
    if not any(feature.name.startswith("steps/") and feature.lengths for feature in found):
        raise ValueError("it declares no sequence called 'steps', so the dataset is not RLDS")
    return found


def _leaves(node: Any, name: str, lengths: tuple[int | None, ...]) -> Iterator[Feature]:
    if older := "content" in node:
        kind, body = _KINDS.get(node["type"].rpartition(".")[2]), node["content"]
    else:
        kind = next((kind for kind in _KINDS.values() if kind in node), None)
        body = node.get(kind)
    if kind == "featuresDict":
        for key, child in (body if older else body.get("features", {})).items():
            yield from _leaves(child, f"{name}/{key}" if name else key, lengths)
    elif kind == "sequence":
        # Protobuf leaves a zero out, and TFDS takes that as unknown too.
        yield from _leaves(body["feature"], name, (*lengths, _size(body.get("length") or None)))
    elif kind == "text":
        yield Feature(name, kind, lengths, "string")
    elif kind == "classLabel":
        yield Feature(name, "tensor", lengths, "int64")
    elif kind in ("tensor", "image"):
        sizes = body["shape"] if older else body.get("shape", {}).get("dimensions", [])
        dtype = {"str": "string", "object": "string"}.get(body["dtype"], body["dtype"])
        if not _DTYPE.fullmatch(dtype):
            raise ValueError(f"{name!r} has the unsupported dtype {dtype!r}")
        encoding = (body.get("encoding") or "none").lower()
        if encoding not in ("none", "bytes", "zlib"):
            raise ValueError(f"{name!r} has the unknown encoding {encoding!r}")
        yield Feature(name, kind, lengths, dtype, tuple(map(_size, sizes)), encoding)
    else:
        raise ValueError(
            f"{name!r} has the unsupported type {node.get('pythonClassName') or node.get('type')}"
        )


def _size(size: Any) -> int | None:
    return None if size is None or int(size) < 0 else int(size)
