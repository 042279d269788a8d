"""Values that are rare, and that NumPy, JSON or torch would change or fail on later."""

import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import replaystore as rs
from replaystore.testing._cases import DTYPES, random_bits
from replaystore.testing._compare import assert_same


def new_buffer(schema=None):
    return rs.ReplayBuffer({"type": "tensor", "capacity": 4, "schema": schema or {}})


@pytest.mark.parametrize(
    ("first", "second", "override"),
    [
        (np.zeros(2), [2**53 + 1, 0.5], {}),
        (np.zeros(2, np.uint64), [np.uint64(2**63 + 1), np.int64(1)], {}),
        (torch.ones(2), b"ab", {}),
        ("text", 1 << 20_000, {}),
        ("text", np.longdouble(1) / 3, {}),
        (1.0, float("inf"), {"dtype": "float8_e5m2fnuz", "round": True}),
    ],
    ids=["mixed_list", "mixed_signs", "bytes", "huge_integer", "long_double", "inf_as_nan"],
)
def test_what_would_change_or_block_a_save_is_refused(first, second, override):
    buffer = new_buffer({"x": override})
    buffer.add({"x": first})
    with pytest.raises(rs.SchemaError, match="'x'"):
        buffer.add({"x": second})
    assert len(buffer) == 1


def test_list_of_large_numbers_passes_if_exact():
    buffer = new_buffer()
    buffer.add({"x": np.zeros(3)})
    buffer.add({"x": [2**60, 1e300, float("inf")]})
    assert buffer[1]["x"].tolist() == [2**60, 1e300, float("inf")]


def test_nested_tensor_is_not_one_row():
    row = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    with pytest.raises(rs.SchemaError, match="dense"):
        new_buffer().add({"x": row})


def test_bytes_with_a_fixed_shape_load_again(tmp_path):
    buffer = new_buffer({"x": {"shape": [2]}})
    buffer.add({"x": np.bytes_(b"ab")})
    buffer.save(tmp_path)
    assert rs.load(tmp_path)[0]["x"].tolist() == list(b"ab")


@pytest.mark.parametrize("shape", [[None, 2], [2, None]], ids=str)
def test_ragged_tensordicts_of_every_dtype_can_be_written_back(shape):
    for dtype in DTYPES:
        buffer, rows = new_buffer({"x": {"shape": shape}}), []
        for size in (1, 3):
            tensor = random_bits(torch.tensor(size), dtype, *(fixed or size for fixed in shape))
            rows.append(TensorDict({"x": tensor}))
        buffer.extend(rows)
        buffer.extend(buffer[:0])
        buffer.extend(buffer[:])
        assert_same([buffer[2], buffer[3]], rows)


def test_a_dtype_that_this_torch_lacks_is_named(tmp_path, monkeypatch):
    buffer = new_buffer()
    buffer.add({"x": torch.zeros(2, dtype=torch.float8_e5m2)})
    buffer.save(tmp_path)
    monkeypatch.delattr(torch, "float8_e5m2")
    with pytest.raises(rs.SchemaError, match="float8_e5m2 needs a newer torch"):
        rs.load(tmp_path)[0]


def test_ragged_dimension_is_not_kept_as_a_batch_size():
    buffer = new_buffer({("agents", "x"): {"shape": [None, 2]}})
    for count in (3, 1):
        buffer.add(TensorDict({"agents": TensorDict({"x": torch.ones(count, 2)}, [count])}))
    assert_same(buffer[1]["agents"], TensorDict({"x": torch.ones(1, 2)}))


def test_text_is_not_split_over_an_inner_batch():
    buffer = new_buffer()
    buffer.add(TensorDict({"agents": TensorDict({"name": "a"}, [2])}))
    buffer.add({"agents": {"name": "xy"}})
    assert buffer[1]["agents"].get("name").tolist() == ["xy", "xy"]


def test_a_ragged_batch_is_an_ordinary_nested_tensor():
    rows = [torch.arange(length, dtype=torch.float32) for length in (3, 1, 2)]
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": 3})
    buffer.extend([TensorDict(x=row) for row in rows])
    ours, theirs = buffer[:]["x"], torch.nested.nested_tensor(rows, layout=torch.jagged)
    for use in (lambda x: x, lambda x: x * 2 + x, copy.deepcopy, lambda x: x.double()):
        assert torch.equal(use(ours).to_padded_tensor(-1), use(theirs).to_padded_tensor(-1))
