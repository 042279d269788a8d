"""Every kind of row that a storage or checkpoint must give back exactly."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, tensorclass
from torch import Tensor

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({x for x in vars(torch).values() if type(x) is torch.dtype} - QUANTIZED, key=str)
TEXTS = ["a", "", "line\nbreak\r\0", "é 漢 🙂", "lone \ud800", "null", "\ud83d\ude00", " pad "]
JSON_VALUES = [
    {"a": [1, 2.0, None], "": {"é": True}},
    None,
    [[1, 2], [3, 4]],
    2**70,
    [float("nan"), float("-inf"), -0.0, 0.1],
    [],
    "text",
    False,
]
KEY_NAMES = [
    *("a/b", "a.b", "a%2Fb", "a\\b", "", " ", ".", "..", "%", "../up", "/root", "@slot", "x@y"),
    *("shape", "device", "meta.json", "data", "Case", "case", "nul", "é", "e\u0301", "漢", "0"),
    *('"; --', "it's", "new\nline", "zero\0byte", "lone\udc80", "long" * 100),
]


class Case(NamedTuple):
    """`rows(ids)` has the batch shape of `ids`, a vector or a scalar. Equal ids give equal rows."""

    rows: Callable[[Tensor], Any]
    schema: Mapping[Any, Any] | str = {}


class Pair(NamedTuple):
    left: Any
    right: Any


@tensorclass
class Pose:
    position: Tensor
    label: str
    extra: TensorDict
    absent: Tensor | None = None


def numbers(ids: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    offsets = torch.arange(int(np.prod(shape))).reshape(shape)
    return (ids.reshape(ids.shape + (1,) * len(shape)) * 10 + offsets).to(dtype)


def each(ids: Tensor, make: Callable[[int], Any]) -> Any:
    return [each(i, make) for i in ids] if ids.ndim else make(int(ids))


def non_tensor(ids: Tensor, make: Callable[[int], Any]) -> Any:
    if ids.ndim:
        return NonTensorStack(*(non_tensor(i, make) for i in ids))
    return NonTensorData(data=make(int(ids)), batch_size=[])


def text(number: int) -> str:
    return TEXTS[number % len(TEXTS)]


def json_value(number: int) -> Any:
    return JSON_VALUES[number % len(JSON_VALUES)]


def tokens(number: int) -> Tensor:
    return torch.arange((3 * number + 2) % 5) + number


def random_bits(ids: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """Arbitrary bit patterns. Id 0 is a signalling NaN in the wider floats, and id 1 is -0.0."""
    size = dtype.itemsize
    table = np.random.default_rng(0).integers(0, 256, (16, *shape, size), np.uint8)
    table[0], table[1] = 255, 0
    table[0, ..., size - 2 : size - 1] = {2: 255, 4: 0xA0, 8: 0xF4}.get(size, 255)
    table[1, ..., -1] = 128
    raw = torch.empty(*ids.shape, *shape, size, dtype=torch.uint8)
    raw[...] = torch.from_numpy(table % 2 if dtype == torch.bool else table)[ids % 16]
    with warnings.catch_warnings(action="ignore"):  # complex32 is "experimental".
        return raw.view(dtype).squeeze(-1)


def _tensordict(ids: Tensor) -> Any:
    inner = {"reward": numbers(ids, 1), "deep": {"flag": ids % 2 == 0}, "empty": {}}
    return TensorDict({"pixels": numbers(ids, 20, 20), "id": ids.clone(), "next": inner}, ids.shape)


def _nested_batch(ids: Tensor) -> Any:
    names = non_tensor(numbers(ids, 2, 3, dtype=torch.int64), text)
    agents = TensorDict({"x": numbers(ids, 2, 3, 4), "name": names}, (*ids.shape, 2, 3))
    return TensorDict({"team": numbers(ids, 2), "agents": agents}, (*ids.shape, 2))


def _tensorclass(ids: Tensor) -> Any:
    extra = TensorDict({"id": ids.clone()}, ids.shape)
    make: Any = Pose
    return make(numbers(ids, 3), non_tensor(ids, text), extra, batch_size=ids.shape)


def _pytree(ids: Tensor) -> Any:
    return {
        "tuple": (numbers(ids, 2), {7: numbers(ids)}),
        "list": [numbers(ids, 1), numbers(ids, 1).numpy()],
        "named": Pair(numbers(ids, 3), OrderedDict(z=numbers(ids), a=numbers(ids, 2))),
        "tensordict": TensorDict({"x": numbers(ids, 2)}, ids.shape),
        "empty": {},
    }


def _every_dtype(ids: Tensor) -> Any:
    return {
        str(dtype): {"scalar": random_bits(ids, dtype), "matrix": random_bits(ids, dtype, 2, 3)}
        for dtype in DTYPES
    }


def _ragged(ids: Tensor) -> Any:
    return {
        "tokens": each(ids, tokens),
        "boxes": each(ids, lambda i: np.full((i % 3, 2), i, np.float32)),
        "image": each(ids, lambda i: random_bits(torch.tensor(i), torch.bfloat16, i % 3, i % 4)),
    }


def _ragged_tensordict(ids: Tensor) -> Any:
    rows = each(ids, tokens)
    column = torch.nested.nested_tensor(rows, layout=torch.jagged) if ids.ndim else rows
    return TensorDict({"id": ids.clone(), "tokens": column}, ids.shape)


def _text_tensordict(ids: Tensor) -> Any:
    blobs = non_tensor(ids, lambda i: b"\0" * i)
    entries = {"text": non_tensor(ids, text), "info": non_tensor(ids, json_value), "blob": blobs}
    return TensorDict(entries, ids.shape)


def _key_names(ids: Tensor) -> Any:
    flat = {name: numbers(ids + i) for i, name in enumerate(KEY_NAMES)}
    texts = {name: each(ids + i, text) for i, name in enumerate(KEY_NAMES)}
    return flat | {"a": {"b": numbers(-ids)}, "texts": texts}


def _reserved_names(ids: Tensor) -> Any:
    names = ("shape", "device", "_type", "batch_size", "keys", "a.b", "a/b")
    return TensorDict({name: numbers(ids + i) for i, name in enumerate(names)}, ids.shape)


_RAGGED = {"shape": [None]}
_JSON = {"dtype": "json"}
CASES = {
    "tensordict": Case(_tensordict),
    "nested_batch_dims": Case(_nested_batch),
    "tensorclass": Case(_tensorclass),
    "tensor": Case(lambda ids: numbers(ids, 2, 3)),
    "scalar_tensor": Case(numbers),
    "numpy": Case(lambda ids: numbers(ids, 3, dtype=torch.float64).numpy()),
    "numpy_dict": Case(lambda ids: {"x": numbers(ids, 2).numpy(), "n": ids.numpy() + 1}),
    "tuple": Case(lambda ids: (numbers(ids, 2), numbers(ids).numpy())),
    "pytree": Case(_pytree),
    "every_dtype": Case(_every_dtype),
    "strings": Case(lambda ids: {"id": ids.clone(), "text": each(ids, text)}),
    "json": Case(lambda ids: {"id": ids.clone(), "info": each(ids, json_value)}, {"info": _JSON}),
    "json_rows": Case(lambda ids: each(ids, json_value), "json"),
    "bytes": Case(lambda ids: {"id": ids.clone(), "blob": each(ids, lambda i: b"\xff\0" * i)}),
    "text_in_tensordict": Case(_text_tensordict, {"info": _JSON}),
    "ragged": Case(
        _ragged, {"tokens": _RAGGED, "boxes": {"shape": [None, 2]}, "image": {"shape": [None] * 2}}
    ),
    "ragged_in_tensordict": Case(_ragged_tensordict, {"tokens": _RAGGED}),
    "key_names": Case(_key_names),
    "reserved_key_names": Case(_reserved_names),
    "zero_sized": Case(lambda ids: {"none": numbers(ids, 3, 0), "id": ids.clone()}),
    "only_zero_sized": Case(lambda ids: numbers(ids, 0)),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def _mixed(ids: Tensor) -> Any:
    return {
        "id": ids.clone(),
        "observation": numbers(ids, 3),
        "text": each(ids, lambda i: f"row {i}"),
        "tokens": each(ids, tokens),
        "next": {"done": (ids % 4 == 3).unsqueeze(-1)},
    }


#: One field of each kind, and an episode end at every fourth id.
MIXED = Case(_mixed, {"tokens": _RAGGED})


def mixed(ids: Any) -> Any:
    """Rows of `MIXED`: one for an int, and a batch for a range or a list."""
    return MIXED.rows(torch.tensor(ids, dtype=torch.int64))
