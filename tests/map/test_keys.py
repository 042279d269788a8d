"""Which keys are the same key."""

import hashlib

import numpy as np
import pytest
import torch
from map.map_data import add, batch, keys, last_digit, values
from tensordict import TensorDict, lazy_stack

import replaystore as rs
from replaystore_map import TensorDictMap


def assert_kept_apart(m, k):
    ids = torch.arange(k.batch_size[0])
    m[k] = batch(v=ids)
    assert len(m) == len(ids)
    assert torch.equal(m[k]["v"], ids)
    assert [m[k[i]]["v"] for i in (0, len(ids) - 1)] == [0, len(ids) - 1]


def one_by_one(*items):
    return lazy_stack([TensorDict().set_non_tensor("k", item) for item in items])


def test_tokens_that_differ_in_the_last(make_map):
    tokens = torch.full((1000, 128), 50_000)
    tokens[:, -1] = torch.arange(1000)
    assert_kept_apart(make_map(capacity=1000), batch(k=tokens))


def test_close_floats(make_map):
    assert_kept_apart(make_map(), batch(k=torch.tensor([[1.0], [1.001]]).expand(2, 64)))


def test_zeros_and_nans_are_compared_by_their_bits(make_map):
    bits = torch.tensor([0, -(2**31), 0x7FC00000, 0x7FC00001], dtype=torch.int32)
    assert_kept_apart(make_map(), batch(k=bits.view(torch.float32)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.complex64, torch.uint16])
def test_dtypes(dtype):
    assert_kept_apart(TensorDictMap(["k"]), batch(k=torch.eye(3).to(dtype).T))


@pytest.mark.parametrize("kind", ["numbers", "images", "text"])
def test_keys_with_one_digest(make_map, monkeypatch, kind):
    monkeypatch.setattr("replaystore_map._codes.digest", lambda exact: np.full(len(exact), -7))
    images = torch.zeros(42, 3, 16, 16, dtype=torch.uint8)
    images[:, -1, -1, -1] = torch.arange(42)
    column = {"numbers": torch.arange(42), "images": images, "text": [*map(str, range(42))]}[kind]
    m, k = make_map(), TensorDict(k=column, batch_size=[42])
    assert_kept_apart(m, k[:40])
    assert m.contains(k).tolist() == [True] * 40 + [False] * 2
    del m[k[0]]
    m[k[[41, 1, 41]]] = values(0, 100, 41)
    for view in (m, TensorDictMap(["k"], m.storage)):
        assert view.get(k, TensorDict(v=-1))["v"].tolist() == [-1, 100, *range(2, 40), -1, 41]


def test_thousands_of_keys_come_and_go():
    m, model, rng = TensorDictMap(["k"], write_fn=add), {}, np.random.default_rng(0)
    twin, everything = TensorDictMap(["k"], m.storage), keys(*range(3000))
    for size in rng.integers(1, 900, 20):
        arriving = rng.integers(3000, size=size).tolist()
        m[keys(*arriving)] = values(*arriving)
        for k in arriving:
            model[k] = model.get(k, 0) + k
        leaving = rng.permutation(list(model))[: size // 2].tolist()
        del twin[keys(*leaving)]
        for k in leaving:
            del model[k]
        found = m.get(everything, TensorDict(v=-1))["v"].tolist()
        assert (len(m), found) == (len(model), [model.get(k, -1) for k in range(3000)])


def test_strings(make_map):
    texts = ["", "a", "a\0", "é", "e\u0301", "\U0001f600", "\ud83d\ude00", "x" * 999, "x" * 1000]
    m = make_map()
    assert_kept_apart(m, one_by_one(*texts))
    assert m[TensorDict(k=["é", "a"], batch_size=[2])]["v"].tolist() == [3, 1]
    assert TensorDict(k="b") not in m


def test_json_and_bytes(make_map):
    m = make_map()
    assert_kept_apart(m, one_by_one("1", 1, 1.0, True, None, {"a": 1, "b": 2}))
    assert m[one_by_one({"b": 2, "a": 1})]["v"] == 5
    assert_kept_apart(make_map(), one_by_one(b"", b"\0", b"\0\0"))


def test_entries_do_not_run_together(make_map):
    k = TensorDict(a=["ab", "a", ""], b=["c", "bc", "abc"], batch_size=[3])
    assert_kept_apart(make_map(["a", "b"]), k)


def test_ragged_keys(make_map):
    m = make_map()
    rows = [torch.zeros(n, dtype=torch.int64) for n in (0, 1, 2, 100)]
    assert_kept_apart(m, lazy_stack([TensorDict(k=row) for row in rows]))
    nested = TensorDict(k=torch.nested.nested_tensor(rows[::-1], layout=torch.jagged), batch_size=4)
    assert m[nested]["v"].tolist() == [3, 2, 1, 0]
    assert m[batch(k=[[0, 0]])]["v"] == 2

    grids = make_map(schema={"key/k": {"shape": [None, None]}})
    grids[TensorDict(k=torch.zeros(2, 3))] = TensorDict(v=1)
    assert TensorDict(k=torch.zeros(3, 2)) not in grids


def test_nested_entries_in_any_order(make_map):
    k = TensorDict({"obs": batch(x=[1, 2], y=[2, 1]), "a/b": torch.tensor([0, 0])}, [2])
    m = make_map(["obs", "a/b"])
    assert_kept_apart(m, k)
    turned = TensorDict({"a/b": torch.tensor([0, 0]), "obs": batch(y=[1, 2], x=[2, 1])}, [2])
    for view in (m, TensorDictMap(["a/b", ("obs", "y"), ("obs", "x")], m.storage)):
        assert view[turned]["v"].tolist() == [1, 0]


def test_another_dtype_is_converted_or_refused(make_map):
    m = make_map()
    m[batch(k=torch.tensor([255, 3], dtype=torch.uint8))] = values(1, 2)
    assert m[batch(k=[3.0, 255.0])]["v"].tolist() == [2, 1]
    for k in (torch.tensor([-1], dtype=torch.int8), [3.5], [259], [[3]]):
        with pytest.raises(rs.SchemaError):
            m.contains(batch(k=k))
        with pytest.raises(rs.SchemaError):
            m[batch(k=k)] = values(0)
    assert len(m) == 2


def test_keys_that_the_schema_rounds_are_one_key():
    rounding = {"key/k": {"dtype": "int64", "round": True}}
    m = TensorDictMap(["k"], {"type": "list", "schema": rounding})
    m[batch(k=[0.9, 1.1])] = values(1, 2)
    assert (len(m), m[keys(1)]["v"]) == (1, 2)


@pytest.mark.parametrize("k", [batch(other=[1]), one_by_one(object()), torch.ones(1)])
def test_malformed_keys_are_not_merely_missing(k):
    with pytest.raises(rs.SchemaError):
        TensorDictMap(["k"])[k] = values(1)


def test_a_projection_merges_neighbours_and_leaves_other_keys_exact(make_map):
    m = make_map(["x", "action"], projection={"bits": 32, "keys": ["x"]})
    x = torch.randn(50, 4, 8, generator=torch.Generator().manual_seed(0))
    k = batch(x=x, action=[0] * 50)
    assert_kept_apart(m, k)
    assert m[batch(x=x.double() * 3 + 1e-7, action=[0] * 50).reshape(5, 10)]["v"][4, 9] == 49
    assert not m.contains(batch(x=x, action=[1] * 50)).any()
    for unfit in (x.reshape(50, 8, 4), x / 0, x.cfloat()):
        with pytest.raises(rs.SchemaError, match="'x'"):
            m.contains(batch(x=unfit, action=[0] * 50))


def test_a_projection_is_the_same_in_any_batch():
    # Sums that nearly cancel, so that a float product's order of adding would decide the signs.
    generator = torch.Generator().manual_seed(0)
    x = torch.tensor([0.1, 0.2, 0.3, 1e-17], dtype=torch.float64)
    k = batch(k=x[torch.randint(4, (60, 300), generator=generator)])
    m = TensorDictMap(["k"], projection={"bits": 512})
    assert_kept_apart(m, k)
    assert all(row in m for row in k.unbind(0))


def test_a_projection_follows_from_its_seed_alone():
    m = TensorDictMap(["k"], projection={"bits": 16, "seed": 5})
    m[batch(k=torch.eye(3))] = values(0, 1, 2)
    stored = m.storage[:]["projection-16-5"]["k", "3"]
    assert stored.numpy().tobytes() == hashlib.shake_256(b"replaystore-map 5").digest(6)


@pytest.mark.parametrize("hash_fn", [last_digit, lambda k: [str(n)[-1] for n in k["k"].tolist()]])
def test_a_users_hash(make_map, hash_fn):
    m = make_map(hash_fn=hash_fn)
    m[keys(1, 2, 11)] = values(1, 2, 3)
    del m[keys(92)]
    assert (len(m), m[keys(21)[0]]["v"], keys(2) in m) == (1, 3, False)


def test_a_hash_needs_a_row_for_each_key():
    with pytest.raises(rs.SchemaError, match="batch size"):
        TensorDictMap(["k"], hash_fn=lambda k: k["k"][:1])[keys(1, 2)] = values(1, 2)
