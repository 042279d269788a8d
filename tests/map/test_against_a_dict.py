"""Random operations, through two maps over one storage, against a dict."""

import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, seed, settings, strategies as st
from map.map_data import batch, digits, values
from tensordict import TensorDict

import replaystore as rs
from replaystore_map import TensorDictMap

CAPACITY, KEYS = 5, 8
OPERATIONS = st.tuples(
    st.sampled_from(["set", "merge", "delete"] * 4 + ["clear", "save", "load"]),
    st.lists(st.tuples(st.integers(0, KEYS - 1), st.integers(0, 9)), min_size=1, max_size=5),
    st.booleans(),
    st.booleans(),
)


def weak_digest(exact):
    return np.array([code[0] % 3 << 61 for code in exact.tolist()], np.int64)


@pytest.mark.parametrize(
    ("kind", "width"), [("list", 1), ("tensor", 99), ("memmap", 99), ("h5", 1)]
)
@seed(0)
@settings(max_examples=12, deadline=None, database=None)
@given(operations=st.lists(OPERATIONS, min_size=10, max_size=30))
def test_random_operations(kind, width, operations):
    def keys(numbers):
        return batch(k=torch.tensor(numbers, dtype=torch.int64)[:, None].expand(-1, width))

    def check(m):
        found = m.get(keys(range(KEYS)), TensorDict(v=-1))["v"].tolist()
        assert (len(m), found) == (len(model), [model.get(k, -1) for k in range(KEYS)])

    with (
        rs.make_storage(kind, capacity=CAPACITY) as storage,
        tempfile.TemporaryDirectory() as folder,
        mock.patch("replaystore_map._codes.digest", weak_digest),
    ):
        maps, model, saved = [TensorDictMap(["k"], storage) for _ in range(2)], {}, None
        for operation, pairs, which, look in operations:
            m, (numbers, new) = maps[which], zip(*pairs, strict=True)
            m.write_fn = digits if operation == "merge" else None
            if operation == "clear":
                m.clear()
                model = {}
            elif operation == "save":
                m.save(folder)
                saved = dict(model)
            elif operation == "load":
                if saved is not None:
                    m.load(folder)
                    model = dict(saved)
            elif operation == "delete":
                if not model.keys() >= set(numbers):
                    with pytest.raises(KeyError):
                        del m[keys(numbers)]
                del m[keys([k for k in numbers if k in model])]
                model = {k: v for k, v in model.items() if k not in numbers}
            elif len(model.keys() | numbers) > CAPACITY:
                with pytest.raises(rs.SlotError):
                    m[keys(numbers)] = values(*new)
            else:
                m[keys(numbers)] = values(*new)
                for k, v in pairs:
                    merged = (model[k] * 10 + v) % 10**12 if k in model else v + 90
                    model[k] = merged if m.write_fn else v
            if look:  # Not always, so that an index has several changes to catch up with.
                check(m)
        for m in (*maps, TensorDictMap(["k"], storage)):
            check(m)
