"""The ways in which writes have lost or changed people's data."""

import ast
import re
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import replaystore as rs
from replaystore.testing._cases import MIXED, mixed
from replaystore.testing._compare import assert_facts, assert_same, contents, facts, files_under
from replaystore.testing._storage.fixtures import NewBuffer, NewStorage, StorageFixtures

_MISSING = object()
_REFUSED = {
    "overflow": ("level", 300),
    "negative": ("level", -1),
    "fraction": ("level", 2.7),
    "nan": ("level", float("nan")),
    "text_for_number": ("level", "7"),
    "lost_precision": ("position", np.full(3, 0.1)),
    "broadcast": ("position", torch.ones(1)),
    "extra_dimension": ("position", torch.ones(1, 3)),
    "tensor_for_text": ("name", torch.ones(1)),
    "extra_key": ("surprise", torch.ones(1)),
    "missing_key": ("position", _MISSING),
}


def _step(number: int, **changes: Any) -> dict[str, Any]:
    step = {
        "name": f"step {number}",
        "position": torch.full((3,), float(number)),
        "level": torch.tensor(number, dtype=torch.uint8),
    }
    return {key: value for key, value in (step | changes).items() if value is not _MISSING}


class WritingTests(StorageFixtures):
    @pytest.mark.parametrize(("key", "value"), _REFUSED.values(), ids=list(_REFUSED))
    def test_refused_write_names_the_key_and_changes_nothing(
        self, new_buffer: NewBuffer, key: str, value: Any
    ) -> None:
        buffer, bad = new_buffer(3, None), _step(9, **{key: value})
        buffer.extend([_step(number) for number in range(4)])
        before = contents(buffer)
        with pytest.raises(rs.SchemaError, match=key):
            buffer.add(bad)
        with pytest.raises(rs.SchemaError, match=key):
            buffer.extend([_step(8), bad])
        with pytest.raises(rs.SchemaError, match=key):
            buffer[0] = bad
        assert_facts(contents(buffer), before)
        assert buffer.add(_step(4)) == 1

    def test_refused_first_write_fixes_no_schema(self, new_buffer: NewBuffer) -> None:
        buffer = new_buffer(schema=None)
        with pytest.raises(rs.SchemaError, match="short"):
            buffer.extend({"long": torch.ones(3), "short": torch.ones(2)})
        with pytest.raises(rs.SlotError, match="gap"):
            buffer[2] = {"long": torch.ones(3)}
        buffer.add(_step(1))
        assert_same(buffer[0], _step(1))

    def test_conversions_that_keep_the_value_pass(self, new_buffer: NewBuffer) -> None:
        buffer = new_buffer(schema=None)
        buffer.add(_step(0))
        buffer.add(_step(1, level=1.0, position=np.ones(3, np.int64)))
        buffer.add(_step(2, level=torch.tensor(2), position=[2.0, 2, 2]))
        assert_same([buffer[1], buffer[2]], [_step(1), _step(2)])

    def test_rounding_is_opt_in_and_never_overflows(self, new_buffer: NewBuffer) -> None:
        buffer = new_buffer(schema={"level": {"dtype": "uint8", "round": True}})
        buffer.add(_step(3, level=2.7))
        with pytest.raises(rs.SchemaError, match="level"):
            buffer.add(_step(4, level=300))
        assert_same(list(map(buffer.__getitem__, range(len(buffer)))), [_step(3)])

    def test_refusal_shows_the_override_that_admits_the_data(self, new_buffer: NewBuffer) -> None:
        steps = [{"x": torch.ones(1), "next": {"reward": r}} for r in (0, np.float64(0.1))]
        buffer = new_buffer(schema=None)
        buffer.add(steps[0])
        with pytest.raises(rs.SchemaError, match="reward") as refusal:
            buffer.add(steps[1])
        override = re.findall(r"schema=(\{.*?\}\})", str(refusal.value))[0]
        buffer = new_buffer(schema=ast.literal_eval(override))
        for step in steps:
            buffer.add(step)
        assert buffer[:]["next"]["reward"].tolist() == [0, 0.1]

    @pytest.mark.parametrize("count", [3, 5, 7, 13])
    def test_adds_equal_one_extend(self, new_buffer: NewBuffer, count: int) -> None:
        added, extended = new_buffer(5), new_buffer(5)
        slots = [added.add(mixed(number)) for number in range(count)]
        assert extended.extend(mixed(range(count))).tolist() == slots
        assert_facts(contents(extended), contents(added))
        newest = sorted(range(count)[-5:], key=lambda number: number % 5)
        assert_same(extended[:], mixed(newest))

    def test_rows_share_no_memory_with_the_caller(self, new_buffer: NewBuffer) -> None:
        buffer = new_buffer(1, {"tokens": {"shape": [None]}, "info": {"dtype": "json"}})
        row: Any = {"x": torch.ones(2), "y": np.ones(2), "tokens": torch.ones(3), "info": [[1]]}
        expected = facts(row)
        buffer.add(row)
        for batch in (None, buffer.sample(1), buffer[:]):
            mine = row if batch is None else {key: batch[key][0] for key in row}
            for key in ("x", "y", "tokens"):
                mine[key] += 1
            mine["info"][0].append(2)
            assert_facts(facts(buffer[0]), expected)

    def test_batch_outlives_its_rows_and_its_storage(self, new_buffer: NewBuffer) -> None:
        buffer = new_buffer(4)
        buffer.extend(mixed(range(4)))
        batch, row = buffer[:], buffer[1]
        buffer.extend(mixed(range(4, 8)))
        buffer.close()
        assert_same([batch, row], [mixed(range(4)), mixed(1)])

    def test_rows_hold_no_graph(self, new_buffer: NewBuffer) -> None:
        buffer, weight = new_buffer(schema=None), torch.ones(2, requires_grad=True)
        buffer.add(TensorDict({"value": weight * 2}))
        with torch.inference_mode():
            buffer.add(TensorDict({"value": torch.full((2,), 2.0)}))
        value = buffer[:]["value"]
        assert not value.requires_grad
        assert_same(value, torch.full((2, 2), 2.0))

    def test_strings_keep_their_rows(self, new_buffer: NewBuffer) -> None:
        buffer = new_buffer(4, None)
        for letter in "abcd":
            buffer.add(TensorDict({"text": letter, "x": torch.ones(1)}))
        assert [buffer[slot]["text"] for slot in range(4)] == list("abcd")
        buffer.add(TensorDict({"text": "longer" * 1000, "x": torch.ones(1)}))
        assert [buffer[slot]["text"] for slot in range(4)] == ["longer" * 1000, *"bcd"]

    def test_ragged_rows_grow_and_shrink_without_padding(self, new_buffer: NewBuffer) -> None:
        buffer = new_buffer(2)
        rows = [{"tokens": torch.arange(size) + size} for size in (40, 1001, 0, 70_000) * 8]
        buffer.add(rows[0])
        for number in range(1, len(rows)):
            slot = buffer.add(rows[number])
            assert_same([buffer[1 - slot], buffer[slot]], rows[number - 1 : number + 1])

    def test_environments_keep_their_own_episodes(self, new_buffer: NewBuffer) -> None:
        buffer, lengths = new_buffer(21, None, num_envs=3), torch.tensor([[3], [5], [7]])
        time = torch.arange(7).expand(3, 7)
        done = (time % lengths == lengths - 1).unsqueeze(-1)
        steps = TensorDict({"id": 10 * lengths + time, "next": {"done": done}}, [3, 7])
        buffer.add(steps[:, 0])
        buffer.extend(steps[:, 1:])
        spans = [(30, 33), (50, 55), (70, 77), (33, 36), (55, 57), (36, 37)]
        assert [e["id"].tolist() for e in buffer.episodes()] == [list(range(*s)) for s in spans]

    def test_second_run_resumes_or_is_refused(
        self, make_storage: NewStorage, tmp_path: Path
    ) -> None:
        def start() -> rs.ReplayBuffer:
            return rs.ReplayBuffer(make_storage(tmp_path, capacity=4, schema=MIXED.schema))

        with closing(start()) as first:
            first.extend(mixed(range(6)))
            expected = contents(first)
        files = files_under(tmp_path)
        try:
            second = start()
        except rs.ReplayStoreError:
            assert files, "nothing stood in the way of a second run"
            assert files_under(tmp_path) == files
            return
        with closing(second):
            if files:
                assert_facts(contents(second), expected)
            second.add(mixed(6))
            assert_same(second[:], mixed([4, 5, 6, 3] if files else [6]))
