"""The suite for hooks."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import replaystore as rs
from replaystore._data.chunks import concatenate, take
from replaystore._plugins.components import build
from replaystore.testing._cases import Case, every_case
from replaystore.testing._compare import assert_facts, assert_same, contents, facts
from replaystore.testing._hooks import Splitting, Watching
from replaystore.testing._transitions import FILLS, Fill, every_fill, transitions

NewHook = Callable[[], rs.Hook]


def _chunk_of(fill: Fill) -> rs.Columns:
    """A buffer's rows and bookkeeping, as a save hands them to the first hook."""
    chunks: list[rs.Columns] = []
    fill(hooks=[Watching(chunks.append)]).state_dict()
    return concatenate(chunks)


def _by_slot(chunks: Iterable[rs.Columns]) -> rs.Columns:
    rows = concatenate(list(chunks))
    rows = take(rows, np.argsort(rows["@slot"]))
    # Core takes bookkeeping in any integer type.
    return rows | {name: rows[name].astype(np.int64) for name in rows if name.startswith("@")}


def _assert_loads(buffer: rs.ReplayBuffer, folder: Path, hooks: list[rs.Hook]) -> None:
    storage = {"type": "tensor", "capacity": buffer.storage.capacity}
    target = rs.ReplayBuffer(storage, hooks=hooks)
    target.load(folder)
    assert_facts(contents(target), contents(buffer))


class HookSuite:
    """Give it the fixture `hook`: an instance, a name, or a mapping with `type`.

    Each load uses a fresh copy, so a hook cannot pass by remembering what it saved.
    """

    @pytest.fixture
    def new_hook(self, hook: Any) -> NewHook:
        return lambda: build("hook", copy.deepcopy(hook), rs.Hook)

    @every_fill
    @pytest.mark.parametrize("rows", [100, 4, 1], ids=["one_chunk", "chunks_of_4", "chunks_of_1"])
    def test_transitions_come_back_exactly(
        self, new_hook: NewHook, fill: Fill, rows: int, tmp_path: Path
    ) -> None:
        buffer = fill(hooks=[Splitting(rows), new_hook()])
        buffer.save(tmp_path)
        _assert_loads(buffer, tmp_path, [Splitting(rows), new_hook()])

    @every_case
    def test_other_data_comes_back_exactly(
        self, new_hook: NewHook, case: Case, tmp_path: Path
    ) -> None:
        storage = {"type": "tensor", "capacity": 8, "schema": case.schema}
        buffer = rs.ReplayBuffer(storage, hooks=[new_hook()])
        buffer.extend(case.rows(torch.arange(8)))
        buffer.save(tmp_path)
        _assert_loads(buffer, tmp_path, [new_hook()])

    @every_fill
    def test_scattered_rows_come_back_exactly(self, new_hook: NewHook, fill: Fill) -> None:
        """An incremental save holds only the rows that changed, without their neighbours."""
        chunk = _chunk_of(fill)
        scattered = take(chunk, np.isin(chunk["@slot"] % 7, [0, 2, 3, 6]))
        expected = facts(_by_slot([scattered]))
        loaded = new_hook().load(iter(list(new_hook().save(iter([scattered])))))
        assert_facts(facts(_by_slot(loaded)), expected)

    @every_fill
    def test_input_is_not_modified(self, new_hook: NewHook, fill: Fill) -> None:
        chunks = list(Splitting(5).save(iter([_chunk_of(fill)])))
        for step in (new_hook().save, new_hook().load):
            before = facts(chunks)
            output = list(step(map(dict, chunks)))
            assert_facts(facts(chunks), before)
            chunks = output

    def test_later_saves_come_back_exactly(self, new_hook: NewHook, tmp_path: Path) -> None:
        rows = transitions(3, 9, 6, 12, 8)
        buffer = rs.ReplayBuffer({"type": "tensor", "capacity": 30}, hooks=[new_hook()])
        # Each save cuts an episode in two, and the last ones wrap.
        for start, stop in [(0, 20), (20, 23), (23, 23), (23, 32), (32, 36)]:
            buffer.extend(rows[start:stop])
            buffer.save(tmp_path)
            _assert_loads(buffer, tmp_path, [new_hook()])
        buffer[[8, 15]] = transitions(2, first=9)
        buffer.save(tmp_path)
        _assert_loads(buffer, tmp_path, [new_hook()])

    def test_one_hook_serves_two_streams_at_once(self, new_hook: NewHook) -> None:
        hook, streams = new_hook(), []
        for name in ("episodes", "n_step"):
            chunk = _chunk_of(FILLS[name])
            expected = copy.deepcopy(_by_slot([chunk]))
            loading = iter(hook.load(iter(hook.save(Splitting(4).save(iter([chunk]))))))
            streams.append((next(loading), loading, expected))
        for first, rest, expected in streams:
            assert_same(_by_slot([first, *rest]), expected)

    def test_empty_buffer_comes_back_empty(self, new_hook: NewHook, tmp_path: Path) -> None:
        buffer = FILLS["episodes"](hooks=[new_hook()])
        buffer.clear()
        buffer.save(tmp_path)
        _assert_loads(buffer, tmp_path, [new_hook()])
