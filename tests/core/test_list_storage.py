from fractions import Fraction

import pytest
import torch
from support import ids, steps

import replaystore as rs

MIXED = [1, "two", {"three": [3.0]}, None, (5,), Fraction(1, 6), b"7"]


def test_it_holds_any_object_and_batches_them_as_a_list():
    buffer, marker = rs.ReplayBuffer("list", seed=0), object()
    buffer.extend(MIXED)
    buffer.add(marker)
    assert buffer[:] == [*MIXED, marker]
    batch, info = buffer.sample(20, return_info=True)
    assert batch == [buffer[slot] for slot in info["index"].tolist()]


def test_with_no_capacity_it_grows(tmp_path):
    buffer = rs.ReplayBuffer("list")
    for start in range(0, 3000, 500):
        buffer.extend(steps(start, start + 500))
    buffer.save(tmp_path)
    for loaded in (rs.load(tmp_path), rs.load(tmp_path, storage="tensor")):
        assert ids(loaded[:]) == list(range(3000))
        assert len(loaded.episodes()) == 600


def test_rows_of_any_form_are_opt_in_once_they_hold_arrays():
    checked, free = rs.make_storage("list"), rs.make_storage("list", schema="object")
    row = {"x": torch.zeros(2)}
    checked[0] = free[0] = row
    with pytest.raises(rs.SchemaError, match="schema='object'"):
        checked[1] = "text"
    free[1] = "text"
    row["x"] += 1
    free[0]["x"].add_(1)
    assert free[0]["x"].tolist() == [0, 0]
    assert free[1] == "text"


def test_other_storages_point_to_it():
    with pytest.raises(rs.SchemaError, match=r"'price'.*Fraction.*'list'"):
        rs.make_storage("tensor", capacity=2)[0] = {"x": torch.zeros(1), "price": Fraction(1, 3)}


def test_pickle_is_opt_in_on_both_sides(tmp_path):
    buffer = rs.ReplayBuffer("list")
    buffer.extend(MIXED[:4])
    buffer.save(tmp_path)
    buffer.extend(MIXED[4:])
    with pytest.raises(rs.ConfigError, match=r"tuple.*allow_pickle"):
        buffer.save(tmp_path)
    assert rs.load(tmp_path, storage="memmap")[:] == MIXED[:4]
    buffer.save(tmp_path, allow_pickle=True)
    with pytest.raises(rs.ConfigError, match="allow_pickle"):
        rs.load(tmp_path)
    with pytest.raises(rs.SchemaError, match="'list'"):
        rs.load(tmp_path, storage="tensor", allow_pickle=True)
    assert rs.load(tmp_path, allow_pickle=True)[:] == MIXED
