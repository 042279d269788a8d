import pytest
import torch
from support import RAGGED, assert_whole, ids, make_buffer, steps, varied

import replaystore as rs


class Shift(rs.Component):
    class Options(rs.Options):
        by: int = 1

    def save(self, chunks):
        return (chunk | {"id": chunk["id"] + self.options.by} for chunk in chunks)

    def load(self, chunks):
        return (chunk | {"id": chunk["id"] - self.options.by} for chunk in chunks)


class Double:
    def save(self, chunks):
        return (chunk | {"id": chunk["id"] * 2} for chunk in chunks)

    def load(self, chunks):
        return (chunk | {"id": chunk["id"] // 2} for chunk in chunks)


def test_the_manifest_records_the_chain(tmp_path):
    rs.register("hook", "shift", Shift)
    buffer = make_buffer(hooks=[{"type": "shift", "by": 3}, Double()])
    buffer.extend(steps(0, 6))
    buffer.save(tmp_path)
    assert rs.inspect(tmp_path).hooks[0] == "shift"
    target = make_buffer()
    for load in (rs.load, target.load):
        with pytest.raises(rs.ConfigError, match="Double"):
            load(tmp_path)
    target.register_load_hook(Double())
    target.load(tmp_path)
    assert ids(target[:]) == ids(rs.load(tmp_path, hooks=[Double()])[:]) == list(range(6))


@pytest.mark.usefixtures("small_chunks")
def test_plain_functions_work_one_way_on_the_users_container(tmp_path):
    buffer = make_buffer(40, schema=RAGGED)
    buffer.extend(varied(0, 50))
    buffer.register_save_hook(lambda rows: rows.set("half", rows["id"] / 2))
    buffer.save(tmp_path)
    assert "half" not in buffer[:]
    loaded = rs.load(tmp_path)
    assert torch.equal(loaded[:]["half"], buffer[:]["id"] / 2)
    loaded.register_load_hook(lambda rows: rows.exclude("half"))
    loaded.load(tmp_path)
    assert loaded.storage.schema == buffer.storage.schema
    assert_whole(loaded[:])


def test_a_function_that_drops_rows_is_refused(tmp_path):
    buffer = make_buffer()
    buffer.extend(steps(0, 6))
    buffer.save(tmp_path)
    buffer.register_save_hook(lambda rows: rows[1:])
    with pytest.raises(rs.SchemaError, match="given 6 rows and returned 5"):
        buffer.save(tmp_path)
    assert len(rs.load(tmp_path)) == 6


def test_a_hook_that_loses_rows_is_caught_on_loading(tmp_path):
    class Lossy(Double):
        def save(self, chunks):
            return ({name: column[1:] for name, column in c.items()} for c in super().save(chunks))

    buffer = make_buffer(hooks=Lossy())
    buffer.extend(steps(0, 6))
    buffer.save(tmp_path)
    with pytest.raises(rs.CorruptionError, match="5 of its 6 rows"):
        buffer.load(tmp_path)
    assert ids(buffer[:]) == list(range(6))
