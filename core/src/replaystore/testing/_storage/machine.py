"""Random sequences of operations, checked against a plain list."""

import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, seed, settings, stateful, strategies as st
from hypothesis.stateful import initialize, invariant, precondition, rule

import replaystore as rs
from replaystore.testing._cases import mixed
from replaystore.testing._compare import assert_same
from replaystore.testing._storage.fixtures import NewBuffer, StorageFixtures

_SETTINGS = settings(
    max_examples=20,
    stateful_step_count=25,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
_SCALARS: list[Callable[[int], Any]] = [int, np.int32, torch.tensor]
_SEQUENCES: list[Callable[[list[Any], Any], Any]] = [
    lambda items, _: items,
    np.array,
    lambda items, dtype: torch.from_numpy(np.array(items, dtype)),
]


@st.composite
def _indices(draw: st.DrawFn, length: int) -> tuple[Any, Any]:
    """An index of live rows, and the slot or the list of slots that it stands for."""
    slots, position = list(range(length)), st.integers(-length, length - 1)
    kind = draw(st.sampled_from(["slice", "mask", "several", "one"]))
    if kind == "one":
        number = draw(position)
        return draw(st.sampled_from(_SCALARS))(number), slots[number]
    if kind == "slice":
        part = draw(st.slices(length))
        return part, slots[part]
    wrap = draw(st.sampled_from(_SEQUENCES))
    if kind == "mask":
        mask = draw(st.lists(st.booleans(), min_size=length, max_size=length))
        return wrap(mask, bool), [slot for slot in slots if mask[slot]]
    numbers = draw(st.lists(position, min_size=1, max_size=6))
    return wrap(numbers, np.int64), [slots[number] for number in numbers]


class ListModel(stateful.RuleBasedStateMachine):
    """`ids` is the id of the row in each slot, and `cursor` the slot that is written next."""

    def __init__(self, new_buffer: NewBuffer, folder: Path) -> None:
        super().__init__()
        self.new_buffer, self.folder = new_buffer, tempfile.mkdtemp(dir=folder)
        self.buffers: list[rs.ReplayBuffer] = []
        self.ids: list[int] = []
        self.cursor, self.unused = 0, count()
        self.saved: tuple[list[int], int, int] | None = None

    @property
    def buffer(self) -> rs.ReplayBuffer:
        return self.buffers[-1]

    def fresh(self, rows: int) -> list[int]:
        return [next(self.unused) for _ in range(rows)]

    def append(self, number: int) -> int:
        slot = self.cursor
        self.ids[slot : slot + 1] = [number]
        self.cursor = (slot + 1) % self.capacity
        return slot

    @initialize(capacity=st.sampled_from([5, 1, 2, 8]), rows=st.integers(1, 9))
    def start(self, capacity: int, rows: int) -> None:
        self.capacity = capacity
        self.buffers.append(self.new_buffer(capacity))
        self.extend(rows, as_list=False)

    @rule()
    def add(self) -> None:
        number = next(self.unused)
        assert self.buffer.add(mixed(number)) == self.append(number)

    @rule(rows=st.integers(0, 18), as_list=st.booleans())
    def extend(self, rows: int, as_list: bool) -> None:
        ids = self.fresh(rows)
        slots = self.buffer.extend(list(map(mixed, ids)) if as_list else mixed(ids))
        assert slots.tolist() == list(map(self.append, ids))

    @precondition(lambda self: self.ids)
    @rule(data=st.data())
    def read_and_assign(self, data: st.DataObject) -> None:
        index, slots = data.draw(_indices(len(self.ids)))
        assert_same(self.buffer[index], mixed(np.array(self.ids)[slots].tolist()))
        several = isinstance(slots, list)
        slots = slots if several else [slots]
        ids = self.fresh(len(slots))
        self.buffer[index] = mixed(ids if several else ids[0])
        for slot, number in zip(slots, ids, strict=True):
            self.ids[slot] = number

    @precondition(lambda self: len(self.ids) < self.capacity)
    @rule(data=st.data(), as_slice=st.booleans())
    def assign_past_the_end(self, data: st.DataObject, as_slice: bool) -> None:
        start = data.draw(st.integers(0, len(self.ids)))
        stop = data.draw(st.integers(len(self.ids) + 1, self.capacity))
        ids = self.fresh(stop - start)
        self.buffer[slice(start, stop) if as_slice else range(start, stop)] = mixed(ids)
        self.ids[start:], self.cursor = ids, stop % self.capacity

    @rule(fault=st.sampled_from(["gap", "capacity", "count", "value"]))
    def refused_write(self, fault: str) -> None:
        rows = mixed(self.fresh(2))
        index = {"gap": [0, len(self.ids) + 2], "capacity": [0, self.capacity], "count": [0]}
        if fault == "value":
            rows["tokens"][1] = torch.tensor([0.5])
            with pytest.raises(rs.SchemaError, match="tokens"):
                self.buffer.extend(rows)
        else:
            with pytest.raises(rs.SchemaError if fault == "count" else rs.SlotError):
                self.buffer[index[fault]] = rows

    @precondition(lambda self: self.ids)
    @rule()
    def clear(self) -> None:
        self.buffer.clear()
        self.ids, self.cursor = [], 0

    @precondition(lambda self: self.ids)
    @rule(size=st.integers(1, 9))
    def sample(self, size: int) -> None:
        batch = self.buffer.sample(size)
        slots = batch.pop("index").tolist()
        assert len(slots) == size
        assert_same(batch, mixed([self.ids[slot] for slot in slots]))

    @rule()
    def save(self) -> None:
        self.buffer.save(self.folder)
        self.saved = self.ids.copy(), self.cursor, self.capacity

    @precondition(lambda self: self.saved)
    @rule(capacity=st.sampled_from([None, 3, 5, 8]))
    def load(self, capacity: int | None) -> None:
        """Go back to the last save, in this buffer or in a new one."""
        assert self.saved is not None
        if capacity is not None:
            self.capacity = capacity
            self.buffers.append(self.new_buffer(capacity))
        self.buffer.load(self.folder, keep_newest=True)
        ids, self.cursor, saved_capacity = self.saved
        self.ids = ids.copy()
        if saved_capacity != self.capacity:
            self.ids = (ids[self.cursor :] + ids[: self.cursor])[-self.capacity :]
            self.cursor = len(self.ids) % self.capacity

    @invariant()
    def matches_the_list(self) -> None:
        assert (len(self.buffer), self.buffer.storage.ledger.cursor) == (len(self.ids), self.cursor)
        assert_same(self.buffer[:], mixed(self.ids))

    def teardown(self) -> None:
        for buffer in self.buffers:
            buffer.close()


class ModelTests(StorageFixtures):
    def test_behaves_like_a_list(self, new_buffer: NewBuffer, tmp_path: Path) -> None:
        run: Callable[..., None] = stateful.run_state_machine_as_test
        run(seed(0)(lambda: ListModel(new_buffer, tmp_path)), settings=_SETTINGS)
