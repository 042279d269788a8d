"""Reading, writing, merging and deleting."""

import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from map.map_data import add, batch, contents, digits, keys, values
from tensordict import TensorDict, lazy_stack, tensorclass
from tensordict.nn import TensorDictModule, TensorDictSequential

import replaystore as rs
from replaystore_map import TensorDictMap


def test_overwriting_keeps_the_length_and_adds_no_key(make_map):
    m = make_map()
    m[keys(1, 2, 3, 4)] = values(10, 20, 30, 40)
    m[keys(4, 1, 2)] = values(41, 11, 21)
    assert contents(m) == {1: 11, 2: 21, 3: 30, 4: 41}
    assert keys(1, 2) in m
    assert keys(1, 5) not in m


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (2, 1, 3), (0,), (2, 0)])
@pytest.mark.parametrize("write_fn", [None, add])
def test_any_batch_shape(shape, write_fn):
    m, count = TensorDictMap(["k"], write_fn=write_fn), torch.Size(shape).numel()
    m[keys(99)] = batch(v=torch.zeros(1, 2))
    k = TensorDict(k=torch.arange(count).reshape(shape), other=torch.ones(shape), batch_size=shape)
    v = TensorDict(v=torch.rand(*shape, 2), batch_size=shape)
    assert m.contains(k).shape == shape
    m[k] = v
    assert (len(m), m[k].batch_size, sorted(k.keys())) == (count + 1, shape, ["k", "other"])
    assert torch.equal(m[k]["v"], v["v"])
    del m[k]
    assert len(m) == 1


def test_a_missing_key_raises_and_changes_nothing(make_map):
    m = make_map()
    with pytest.raises(KeyError, match="lacks this key"):
        m[keys(1)[0]]
    m[keys(1, 2)] = values(10, 20)
    with pytest.raises(KeyError, match=r"1 of the 3 keys, first that at \[1\]"):
        m[keys(1, 7, 2)]
    with pytest.raises(rs.ReplayStoreError, match="Nothing was deleted"):
        del m[keys(1, 7)]
    assert contents(m) == {1: 10, 2: 20}


def test_get_fills_in_defaults(make_map):
    m = make_map()
    assert m.get(keys(1, 2), TensorDict(v=-1))["v"].tolist() == [-1, -1]
    m[keys(1)] = values(10)
    assert m.get(keys(2, 1), TensorDict(v=-1))["v"].tolist() == [-1, 10]
    default = values(5, 6, 7, 8).reshape(2, 2)
    assert m.get(keys(2, 1, 1, 3).reshape(2, 2), default)["v"].tolist() == [[5, 10], [10, 8]]
    assert default["v"].tolist() == [[5, 6], [7, 8]]
    assert m.get(keys(2)[0]) is None
    assert m.get(keys(2)[0], "none") == "none"
    assert m.get(keys(1)[0], "none")["v"] == 10
    with pytest.raises(KeyError, match="default"):
        m.get(keys(1, 2))
    for unfit in (TensorDict(v=0.5), TensorDict(w=0), values(1, 2, 3), 0):
        with pytest.raises(rs.SchemaError):
            m.get(keys(1, 2), unfit)


def test_a_full_map_refuses_the_whole_batch(make_map):
    m = make_map(capacity=3)
    with pytest.raises(rs.SlotError, match="full"):
        m[keys(1, 2, 3, 4)] = values(0, 0, 0, 0)
    assert m.storage.schema is None
    m[keys(1, 2, 1, 2)] = values(0, 0, 10, 20)
    with pytest.raises(rs.SlotError, match=r"holds 2 keys of a capacity of 3, and .* has 2 new"):
        m[keys(1, 3, 4)] = values(0, 0, 0)
    assert contents(m) == {1: 10, 2: 20}


def test_deleted_keys_make_room(make_map):
    m = make_map(capacity=3)
    m[keys(1, 2, 3)] = values(10, 20, 30)
    del m[keys(2, 1, 2)]
    assert contents(m) == {3: 30}
    m[keys(2, 4)] = values(21, 40)
    assert contents(m) == {2: 21, 3: 30, 4: 40}
    m.clear()
    assert contents(m) == {}
    m[keys(5, 6, 7)] = values(1, 2, 3)
    assert contents(m) == {5: 1, 6: 2, 7: 3}


def test_write_fn_takes_repeats_in_order(make_map):
    m = make_map(write_fn=digits)
    m[keys(1, 2, 1)] = values(1, 2, 3)
    k, v = keys(3, 1, 3, 1, 3, 2), values(4, 5, 6, 7, 8, 9)
    m[k.reshape(2, 3)] = v.reshape(2, 3)
    assert contents(m) == {1: 91357, 2: 929, 3: 9468}


def test_write_fn_may_change_its_arguments_and_add_entries():
    def tally(new, stored=None):
        new["v"] += 0 if stored is None else stored["v"]
        return new.set("n", torch.ones_like(new["v"]) if stored is None else stored["n"] + 1)

    m, given = TensorDictMap(["k"], write_fn=tally), values(1, 2, 4)
    m[keys(1, 1, 1)] = given
    assert m[keys(1)[0]].to_dict() == {"v": 7, "n": 3}
    assert (list(given.keys()), given["v"].tolist()) == (["v"], [1, 2, 4])


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (lambda new: 1 / 0, ZeroDivisionError),
        (lambda new: new / 2, rs.SchemaError),
        (lambda new: new.expand(2, 1).reshape(2), rs.SchemaError),
        (lambda new: None, rs.SchemaError),
    ],
)
def test_a_failure_late_in_a_batch_changes_nothing(make_map, fault, error):
    m = make_map(write_fn=lambda new, stored=None: fault(new) if (new["v"] == 3).any() else new)
    m[keys(1)] = values(10)
    with pytest.raises(error):
        m[keys(1, 2, 2, 2)] = values(0, 1, 2, 3)
    assert contents(m) == {1: 10}


@pytest.mark.parametrize("unfit", [values(1), batch(v=[1, 0.5]), batch(w=[1, 2]), {"v": [1, 2]}])
def test_refused_values_add_no_key(make_map, unfit):
    m = make_map()
    m[keys(1)] = values(10)
    with pytest.raises(rs.SchemaError):
        m[keys(1, 2)] = unfit
    assert contents(m) == {1: 10}


def test_write_fn_may_read_the_map_but_not_change_it():
    m = TensorDictMap(["k"], write_fn=lambda new: new + len(m))
    m[keys(1)], m[keys(2)] = values(0), values(0)
    m.write_fn = lambda new: m.__delitem__(keys(1))
    with pytest.raises(rs.ConfigError, match="may not change the map"):
        m[keys(3)] = values(0)
    assert contents(m) == {1: 0, 2: 1}


@pytest.mark.parametrize("write_fn", [None, lambda new, stored=None: new])
def test_text_and_ragged_values(make_map, write_fn):
    m = make_map(write_fn=write_fn)
    rows = [TensorDict(text=f"né {i}", line={"moves": torch.arange(i)}) for i in range(4)]
    m[keys(1, 2, 1, 3)] = lazy_stack(rows)
    del m[keys(2)]
    found = m.get(keys(3, 2, 1), rows[0])
    assert list(found["text"]) == ["né 3", "né 0", "né 2"]
    assert [row.tolist() for row in found["line", "moves"].unbind()] == [[0, 1, 2], [], [0, 1]]


def test_out_keys_and_collate_fn():
    m = TensorDictMap(["k"], out_keys=["v"], collate_fn=lambda found: found["v"].tolist())
    m[keys(1, 2)] = batch(v=[10, 20], extra=[0, 0])
    assert m[keys(2, 1)] == [20, 10]
    assert m.get(keys(3, 1), TensorDict(v=0, extra=0)) == [0, 10]
    assert "value/extra" not in m.storage.schema.fields
    with pytest.raises(rs.SchemaError, match=r"need the entries \['v'\]"):
        m[keys(1)] = batch(extra=[0])


def test_as_a_module():
    source, dest = batch(k=[1, 2], noise=[0, 0]), TensorDict({"next": values(10, 20)}, [2])
    m = TensorDictMap.from_tensordict_pair(source, dest, ["k"], max_size=2)
    assert (len(m), m.storage.capacity, m.in_keys, m.out_keys) == (0, 2, ["k"], ["next"])
    m[source] = dest
    chain = TensorDictSequential(m, TensorDictModule(torch.neg, [("next", "v")], ["negative"]))
    assert chain(keys(2, 1))["negative"].tolist() == [-20, -10]
    with pytest.raises(rs.SchemaError, match="source"):
        TensorDictMap.from_tensordict_pair(source, dest, ["absent"])


def test_tensorclasses():
    @tensorclass
    class Pair:
        k: torch.Tensor
        v: torch.Tensor

    pairs, m = Pair(torch.arange(2), torch.ones(2), batch_size=[2]), TensorDictMap(["k"])
    m[pairs] = pairs
    assert m.out_keys == ["k", "v"]
    assert m[pairs]["v"].tolist() == [1, 1]


def test_reads_writes_and_copies_share_nothing():
    m, k, v = TensorDictMap(["k"], {"type": "tensor", "capacity": 4}), keys(1), values(10)
    m[k] = v
    k["k"] += 1
    v["v"] += 1
    m[keys(1)]["v"].zero_()
    twin = copy.deepcopy(m)
    twin[keys(2)] = values(20)
    assert (contents(m), contents(twin)) == ({1: 10}, {1: 10, 2: 20})


@pytest.mark.parametrize(
    "options",
    [
        {"in_keys": "k"},
        {"in_keys": []},
        {"in_keys": ["a", ("a", "b")]},
        {"write_fn": "add"},
        {"projection": 8},
        {"projection": {"bits": 0}},
        {"projection": {"bit": 8}},
        {"projection": {"keys": ["other"]}},
        {"projection": {}, "hash_fn": len},
        {"storage": {"type": "list", "schema": "object"}},
        {"storage": {"type": "ensemble", "members": ["list"]}},
    ],
)
def test_wrong_arguments(options):
    with pytest.raises(rs.ConfigError):
        TensorDictMap(**{"in_keys": ["k"]} | options)


def test_a_closed_storage_answers_nothing(make_map):
    m = make_map()
    m[keys(1)] = values(10)
    m.storage.close()
    with pytest.raises(rs.StorageError, match="closed"):
        m.contains(keys(1))


def test_the_example_counts_every_visit(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/visit_counts.py", run_name="__main__")
    assert re.fullmatch(r"800 visits to 1\d\d of 144 cells\n", capsys.readouterr().out)


def test_the_repr_shows_what_was_given():
    m = TensorDictMap(["k"], write_fn=add, projection={"bits": 8})
    given = "in_keys=['k'], projection={'bits': 8, 'seed': 0, 'keys': ['k']}, write_fn=add"
    assert repr(m) == f"TensorDictMap({given}, storage={m.storage!r})"
