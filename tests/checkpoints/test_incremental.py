import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from support import assert_whole, files_under, fork, ids, join, make_buffer, steps, steps_numbered

import replaystore as rs

ROWS = 20_000


def size_of(folder):
    return sum(map(len, files_under(folder).values()))


def bytes_written(buffer, folder):
    before = files_under(folder)
    buffer.save(folder)
    return sum(len(data) for path, data in files_under(folder).items() if before.get(path) != data)


def scatter(buffer, count, first):
    slots = np.random.default_rng(first).choice(len(buffer), count, replace=False)
    buffer[slots] = steps(first, first + count)


@pytest.mark.parametrize("storage", ["tensor", "memmap"])
@pytest.mark.parametrize("change", ["append", "wrap", "assign"])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_change_of_one_percent_writes_under_five(tmp_path, storage, change, resumed):
    buffer = make_buffer(ROWS * (2 if change == "append" else 1), storage)
    buffer.extend(steps(0, ROWS))
    full = bytes_written(buffer, tmp_path)
    buffer = rs.load(tmp_path) if resumed else buffer
    if change == "assign":
        scatter(buffer, ROWS // 100, ROWS)
    else:
        buffer.extend(steps(ROWS, ROWS + ROWS // 100))
    assert bytes_written(buffer, tmp_path) < 0.05 * full
    assert ids(rs.load(tmp_path)[:]) == ids(buffer[:])


def test_compaction_keeps_the_folder_within_twice_a_full_save(tmp_path):
    buffer = make_buffer(ROWS)
    buffer.extend(steps(0, ROWS))
    scatter(buffer, ROWS, ROWS)
    full, sizes = bytes_written(buffer, tmp_path), []
    for lap in range(2, 14):
        scatter(buffer, ROWS // 4, lap * ROWS)
        buffer.save(tmp_path)
        sizes.append(size_of(tmp_path))
    assert 1.5 * full < max(sizes) <= 2 * full
    assert min(sizes) < 1.2 * full
    assert ids(rs.load(tmp_path)[:]) == ids(buffer[:])


def test_keep_retains_earlier_saves_and_is_remembered(tmp_path):
    buffer, history = make_buffer(8), {}
    for version in range(1, 10):
        buffer.extend(steps(3 * version, 3 * version + 3))
        buffer.save(tmp_path, **({"keep": 3} if version == 1 else {}))
        history[version] = ids(buffer[:])
        kept = rs.verify(tmp_path).versions
        assert kept == list(history)[-3:]
        assert [ids(rs.load(tmp_path, version=v)[:]) for v in kept] == [history[v] for v in kept]
    with pytest.raises(rs.CheckpointNotFoundError, match=r"\[7, 8, 9\]"):
        rs.load(tmp_path, version=6)
    buffer.clear()
    buffer.save(tmp_path, keep=1)
    assert list((tmp_path / "segments").iterdir()) == []


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_runs_that_branch_never_mix_their_saves(tmp_path_factory, data):
    folder, buffers = tmp_path_factory.mktemp("run"), [make_buffer(12), make_buffer(12)]
    buffers[0].extend(steps(0, 12))
    buffers[0].save(folder, keep=3)
    buffers[1].load(folder)
    for number in range(100, 900, 100):
        buffer = data.draw(st.sampled_from(buffers))
        move = data.draw(st.sampled_from(["extend", "extend", "assign", "load", "clear"]))
        if move == "load":
            buffer.load(folder, version=data.draw(st.sampled_from(rs.inspect(folder).versions)))
        elif move == "clear":
            buffer.clear()
        buffer.extend(steps(number, number + data.draw(st.integers(1, 3))))
        if move == "assign":
            scatter(buffer, 1, number + 50)
        buffer.save(folder)
        assert ids(rs.load(folder)[:]) == ids(buffer[:])


def test_a_save_does_not_build_on_a_missing_file(tmp_path):
    buffer = make_buffer(100)
    buffer.extend(steps(0, 90))
    buffer.save(tmp_path)
    next(tmp_path.rglob("*.chunk")).unlink()
    buffer.extend(steps(90, 91))
    buffer.save(tmp_path)
    assert ids(rs.load(tmp_path)[:]) == list(range(91))


def test_a_forked_copy_saves_its_own_rows(tmp_path):
    buffer = make_buffer(100)
    buffer.extend(steps(0, 50))
    buffer.save(tmp_path)
    join(fork(lambda: (buffer.extend(steps(500, 505)), buffer.save(tmp_path))))
    buffer.extend(steps_numbered(torch.arange(50, 60)))
    buffer.save(tmp_path)
    loaded = rs.load(tmp_path)[:]
    assert ids(loaded) == list(range(60))
    assert_whole(loaded)
