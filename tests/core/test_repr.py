import pytest
import torch
from support import make_buffer

import replaystore as rs


def test_a_buffer_shows_its_rows_fields_and_settings():
    sampler = {"type": "prioritized", "alpha": 0.7}
    buffer = make_buffer(5000, schema={"ids": {"shape": [None]}}, sampler=sampler, batch_size=4)
    around = "ReplayBuffer(TensorStorage({}), sampler=Prioritized(alpha=0.7), batch_size=4)"
    assert repr(buffer) == around.format("0 of 5,000 rows")
    buffer.add({"image": torch.zeros(3, 8, dtype=torch.uint8), "ids": torch.arange(2), "a": "text"})
    fields = "image uint8[3, 8], ids int64[?], a json"
    assert repr(buffer) == around.format(f"1 of 5,000 rows: {fields}")
    buffer.close()
    assert repr(buffer) == around.format(f"closed: {fields}")


def test_of_many_fields_the_largest_are_shown():
    storage = rs.make_storage("list")
    storage[0] = {f"k{size}": torch.zeros(size) for size in (1, 9, 2, 8, 3, 7, 4, 6)}
    shown = ", ".join(f"k{size} float32[{size}]" for size in (9, 8, 3, 7, 4, 6))
    assert repr(storage) == f"ListStorage(1 row: {shown} and 2 more)"


@pytest.mark.parametrize("name", ["memmap", "h5", "frames"])
def test_a_storage_on_disk_shows_its_place(name, tmp_path):
    with rs.make_storage(name, capacity=3, path=tmp_path / "rows") as storage:
        assert f"0 of 3 rows in {str(tmp_path / 'rows')!r}" in repr(storage)
