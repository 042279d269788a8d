"""What is saved is what is loaded."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import replaystore as rs
from replaystore.testing._cases import Case, every_case, mixed
from replaystore.testing._checkpointer.fixtures import CheckpointerFixtures, NewBuffer
from replaystore.testing._compare import assert_facts, assert_same, contents
from replaystore.testing._hooks import Reshaping, Splitting
from replaystore.testing._transitions import Fill, every_fill


class RoundTripTests(CheckpointerFixtures):
    @every_case
    def test_every_kind_of_row(self, new_buffer: NewBuffer, place: Path, case: Case) -> None:
        buffer = new_buffer(storage={"type": "tensor", "capacity": 8, "schema": case.schema})
        buffer.extend(case.rows(torch.arange(8)))
        buffer.save(place)
        assert_same(rs.load(place)[:], case.rows(torch.arange(8)))

    @every_fill
    def test_transitions(self, checkpointer: Any, place: Path, fill: Fill) -> None:
        buffer = fill(checkpointer=checkpointer)
        buffer.save(place)
        assert_facts(contents(rs.load(place)), contents(buffer))

    @pytest.mark.parametrize("rows", [0, 1, 8, 13], ids=["empty", "one_row", "full", "wrapped"])
    def test_load_replaces_other_rows_and_writing_goes_on(
        self, new_buffer: NewBuffer, place: Path, rows: int
    ) -> None:
        buffer = new_buffer(range(rows))
        buffer.save(place)
        target = new_buffer(range(50, 55), checkpointer="native")  # The format must be detected.
        target.load(place, continue_episodes=True)
        assert_facts(contents(target), contents(buffer))
        for each in (buffer, target):
            each.extend(mixed(range(20, 23)))
        assert_facts(contents(target), contents(buffer))

    def test_cleared_buffer_keeps_its_schema(self, new_buffer: NewBuffer, place: Path) -> None:
        buffer = new_buffer(range(5))
        buffer.save(place)
        buffer.clear()
        buffer.save(place)
        loaded = rs.load(place)
        assert (len(loaded), loaded.storage.schema) == (0, buffer.storage.schema)

    def test_storage_alone(self, new_buffer: NewBuffer, checkpointer: Any, place: Path) -> None:
        source, target = rs.make_storage("list"), rs.make_storage("tensor", capacity=4)
        source[:3] = new_buffer(range(3))[:]
        source.save(place, checkpointer)
        target.load(place)
        assert_same(target[:], mixed(range(3)))

    def test_objects_need_pickle_to_be_allowed(self, new_buffer: NewBuffer, place: Path) -> None:
        objects = ["text", {"a": [1, None]}, (1, 2), Fraction(1, 3), {3: np.ones(2)}, b"\0"]
        buffer = new_buffer(storage={"type": "list", "schema": "object"})
        buffer.extend(objects[:2])
        buffer.save(place)
        buffer.extend(objects[2:])
        with pytest.raises(rs.ConfigError, match="allow_pickle"):
            buffer.save(place)
        assert_same(rs.load(place)[:], objects[:2])
        buffer.save(place, allow_pickle=True)
        with pytest.raises(rs.ConfigError, match="allow_pickle"):
            rs.load(place)
        assert_same(rs.load(place, allow_pickle=True)[:], objects)

    @pytest.mark.parametrize("sampler", ["uniform", "without_replacement"])
    @pytest.mark.parametrize("drawn", [0, 1])
    def test_resumed_run_draws_the_same_batches(
        self, new_buffer: NewBuffer, place: Path, sampler: str, drawn: int
    ) -> None:
        buffer = new_buffer(range(11), sampler=sampler, batch_size=3)
        for _ in range(drawn):
            buffer.sample()
        buffer.save(place)
        resumed = rs.load(place)
        for _ in range(6):
            assert_same(resumed.sample(), buffer.sample())

    def test_other_capacities(self, new_buffer: NewBuffer, place: Path) -> None:
        new_buffer(range(13)).save(place)
        larger, smaller = new_buffer(capacity=20), new_buffer([99], capacity=3)
        larger.load(place)
        assert_same(larger[:], mixed(range(5, 13)))
        with pytest.raises(rs.ConfigError, match="keep_newest"):
            smaller.load(place)
        assert_same(smaller[:], mixed([99]))
        smaller.load(place, keep_newest=True)
        assert_same(smaller[:], mixed(range(10, 13)))

    def test_newest_save_wins(self, new_buffer: NewBuffer, place: Path) -> None:
        buffer = new_buffer(range(6))
        for ids in ([], [6], [7, 8, 9], []):
            buffer.extend(mixed(ids))
            buffer[2] = mixed(50 + len(ids))
            buffer.save(place)
            assert_facts(contents(rs.load(place)), contents(buffer))
        # As many writes as the first buffer's, so that only the rows tell the two apart.
        stranger = new_buffer(range(100, 114))
        stranger.save(place)
        assert_facts(contents(rs.load(place)), contents(stranger))

    def test_save_straight_after_a_load(self, new_buffer: NewBuffer, place: Path) -> None:
        buffer = new_buffer(range(11))
        buffer.save(place)
        loaded = rs.load(place)
        loaded.save(place)
        assert_facts(contents(rs.load(place)), contents(buffer))
        assert_facts(contents(loaded), contents(buffer))

    def test_rows_of_several_chunks(self, new_buffer: NewBuffer, place: Path) -> None:
        buffer = new_buffer(storage={"type": "tensor", "capacity": 10})
        frames = np.arange(13 << 18, dtype=np.int32).reshape(13, -1)  # A megabyte a row.
        buffer.extend({"frame": frames})
        buffer.save(place, wait=False).result()
        assert np.array_equal(rs.load(place)[:]["frame"], frames[[10, 11, 12, *range(3, 10)]])

    @pytest.mark.parametrize("reshape", [False, True], ids=["boundaries", "column_lengths"])
    def test_user_hooks_get_their_chunks_back(
        self, new_buffer: NewBuffer, place: Path, reshape: bool
    ) -> None:
        hooks = [Splitting(3), Reshaping()] if reshape else [Splitting(3)]
        buffer = new_buffer(range(13), hooks=hooks)
        buffer.save(place)
        assert_facts(contents(rs.load(place, hooks=hooks)), contents(buffer))
        with pytest.raises(rs.ConfigError, match="Splitting"):
            rs.load(place)

    def test_one_way_functions(self, new_buffer: NewBuffer, place: Path) -> None:
        buffer, target = new_buffer(range(4)), new_buffer()
        buffer.register_save_hook(lambda rows: {"id": rows["id"] * 2})
        target.register_load_hook(lambda rows: {"id": rows["id"] + 1})
        buffer.save(place)
        target.load(place)
        assert_same(target[:], {"id": torch.tensor([1, 3, 5, 7])})

    def test_inspect_and_verify_describe_it(self, new_buffer: NewBuffer, place: Path) -> None:
        new_buffer(range(13)).save(place)
        summary = rs.inspect(place)
        assert (summary.length, summary.capacity, summary.write_count) == (8, 8, 13)
        assert list(summary.fields) == ["id", "observation", "text", "tokens", "next/done"]
        assert summary.size > 0
        assert rs.verify(place) == summary
        assert len(rs.load(place, version=summary.version)) == 8
        with pytest.raises(rs.CheckpointNotFoundError):
            rs.load(place, version=summary.version + 1)

    def test_checkpoint_can_be_moved(self, new_buffer: NewBuffer, place: Path) -> None:
        buffer = new_buffer(range(13))
        buffer.save(place)
        moved = place.parent.rename(place.parent.with_name("moved [é] #1 *"))
        assert_facts(contents(rs.load(moved / place.name)), contents(buffer))
