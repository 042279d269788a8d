"""Reads a dataset's description, without building its spaces or its environment."""

import json
import math
from collections.abc import Mapping
from typing import Any

#: The dtype and shape of each array in a space, by a name such as "observations/goal/0".
#: Text has None.
Spaces = dict[str, Any]

_DESCRIPTIVE = (
    "dataset_id data_format minari_version total_episodes total_steps description author "
    "algorithm_name code_permalink requirements ref_min_score ref_max_score env_spec "
    "observation_space action_space"
)
# An image's bounds run to megabytes, which every opening of the cache would have to parse.
_LONGEST_DETAIL = 20_000


def spaces_of(metadata: Mapping[str, Any]) -> Spaces:
    found: Spaces = {}
    for kind in ("observation", "action"):
        if (space := metadata.get(f"{kind}_space")) is not None:
            found |= _leaves(json.loads(space) if isinstance(space, str) else space, f"{kind}s")
    return found


def _leaves(space: Mapping[str, Any], name: str) -> Spaces:
    match space["type"]:
        case "Dict" | "Tuple":
            inner = space["subspaces"]
            found: Spaces = {}
            for key, subspace in inner.items() if isinstance(inner, dict) else enumerate(inner):
                found |= _leaves(subspace, f"{name}/{key}")
            return found
        case "Box":
            dtype, shape = space["dtype"], space["shape"]
        case "Discrete":
            dtype, shape = space.get("dtype", "int64"), []
        case "MultiDiscrete":
            dtype, shape = space.get("dtype", "int64"), _shape(space["nvec"])
        case "MultiBinary":
            dtype, shape = "int8", space["n"] if isinstance(space["n"], list) else [space["n"]]
        case "Text":
            return {name: None}
        case _:  # A user's own space: its arrays are served as they are stored.
            return {}
    return {name: {"dtype": dtype, "shape": shape}}


def _shape(nested: Any) -> list[int]:
    return [len(nested), *_shape(nested[0])] if isinstance(nested, list) else []


def details_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    found = {key: metadata[key] for key in _DESCRIPTIVE.split() if key in metadata}
    return {
        key: value
        for key, value in found.items()
        if len(str(value)) <= _LONGEST_DETAIL
        and (not isinstance(value, float) or math.isfinite(value))
    }
