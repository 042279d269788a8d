"""Bit-for-bit comparison. `==` would confuse 0.0 with -0.0, 1 with True, and NaN with nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor

import replaystore as rs

Facts = dict[str, Any]


def facts(value: Any, path: str = "value") -> Facts:
    """The type, shape and bytes of everything in a value, by path. Later changes do not show."""
    if is_non_tensor(value):
        return facts(value.tolist() if value.batch_size else value.data, path)
    if isinstance(value, torch.Tensor) and value.is_nested:
        return facts(list(value.unbind()), path)
    if isinstance(value, torch.Tensor):
        return {path: (value.dtype, tuple(value.shape), _tensor_bytes(value))}
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return {path: (value.dtype, value.shape, value.tobytes())}
    form: Any = type(value).__name__
    if isinstance(value, TensorDictBase) or is_tensorclass(value):
        form = ("TensorDict" if isinstance(value, TensorDictBase) else form, value.batch_size)
        items = list(value.items())
    elif isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, list | tuple | np.ndarray):
        items = list(enumerate(value))
    else:
        return {path: (form, repr(value) if isinstance(value, float) else value)}
    found = {path: form}
    for key, item in items:
        found |= facts(item, f"{path}[{key!a}]")
    return found


def _tensor_bytes(tensor: torch.Tensor) -> bytes:
    # As integers, because torch cannot copy some dtypes. A complex128 is two of the widest.
    plain = tensor.detach().resolve_conj().resolve_neg()
    plain = torch.view_as_real(plain) if plain.dtype == torch.complex128 else plain
    integer = getattr(torch, f"int{8 * plain.element_size()}")
    return plain.view(integer).numpy(force=True).tobytes()


def assert_facts(actual: Facts, expected: Facts) -> None:
    __tracebackhide__ = True
    for path, fact in expected.items():
        assert path in actual, f"{path} is missing"
        assert actual[path] == fact, f"{path} differs"
    assert not actual.keys() - expected.keys(), "there are unexpected entries"


def assert_same(actual: Any, expected: Any) -> None:
    __tracebackhide__ = True
    assert_facts(facts(actual), facts(expected))


def contents(buffer: rs.ReplayBuffer) -> Facts:
    """The rows, the cursor and the episode links: all that makes two buffers equal."""
    storage, length = buffer.storage, len(buffer)
    with storage.lock:
        ledger = storage.ledger
        state = {
            "length": length,
            "cursor": ledger.cursor,
            "write_count": buffer.write_count,
            "rows": buffer[:] if length else None,
            "marks": {name: marks[:length] for name, marks in ledger.marks.items()},
        }
        return facts(state, "buffer")


def files_under(folder: Path) -> dict[Path, tuple[bytes, int]]:
    """Each file's content and time of change."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}
