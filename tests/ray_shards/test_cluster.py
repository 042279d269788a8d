"""Everything that needs Ray. It is one module, so that one cluster serves it all."""

import copy
import os
import re
import runpy
import shutil
import signal
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from support import (
    RAGGED,
    assert_frequencies,
    assert_whole,
    ids,
    make_buffer,
    steps,
    steps_numbered,
    varied,
)

import replaystore as rs
from replaystore import formats
from replaystore_ray._saving import _Saver

ROOT = Path(__file__).parents[2]
PRIORITIZED = {"type": "prioritized", "alpha": 0.7, "beta": 0.5}
SIZES = (10, 30, 80)


def fill_unevenly(buffer):
    """One unfinished episode to each shard."""
    for writer, rows in enumerate(steps(0, sum(SIZES), episode=1000).split(list(SIZES))):
        buffer.extend(rows, writer_id=writer)
        buffer.storage.flush()
    assert buffer.storage.lengths() == list(SIZES)


def slots_of(buffer):
    bounds, lengths = buffer.storage.client.bounds, buffer.storage.lengths()
    return torch.cat([torch.arange(n) + first for first, n in zip(bounds, lengths, strict=False)])


def by_id(buffer):
    return dict(zip(ids(buffer[:]), buffer.priorities().tolist(), strict=True))


def episodes(buffer):
    return sorted(ids(episode) for episode in buffer.episodes())


def on_shard(buffer, shard, function):
    return ray.get(buffer.storage.client.actors[shard].__ray_call__.remote(function))


def draws(buffer, count=150):
    return torch.cat([buffer.sample() for _ in range(count)])


# Restarts. The first test needs new actors, which Ray can build again from their first arguments.


def test_a_killed_shard_comes_back_from_its_checkpoint(sharded, tmp_path):
    buffer = sharded(sampler={"type": "slice", "length": 4, "starts": "prioritized"})
    other, rows = copy.deepcopy(buffer), steps(0, 35, episode=100)
    buffer.extend(rows[:10])
    buffer.save(tmp_path)
    buffer.extend(rows[10:20])
    old = buffer.sample()
    buffer.extend(steps(100, 105), writer_id="on another shard")
    assert buffer.storage.lengths() == [20, 5, 0]
    os.kill(on_shard(buffer, 0, lambda _: os.getpid()), signal.SIGKILL)
    buffer.extend(rows[20:])  # On their way while the shard is down, to the slots that were lost.
    with pytest.warns(RuntimeWarning, match="Shard 0 restarted from version 1 .* lost 10 rows"):
        buffer.storage.flush()
    assert buffer.storage.losses() == [(0, 10, str(tmp_path), 1)]
    buffer.update_priority(old, 500.0)
    assert buffer.priorities().max() == 1
    assert episodes(buffer) == [list(range(10)), list(range(20, 35)), list(range(100, 105))]
    assert (draws(buffer, 10)["id"].diff() == 1).all()
    with pytest.warns(RuntimeWarning, match="restarted"):
        assert len(other) == 30


@pytest.mark.filterwarnings("ignore:Shard 0 restarted")
def test_a_restart_never_hides_a_missing_checkpoint_or_undoes_a_clear(sharded, tmp_path):
    def restart(shard):
        vars(shard).clear()
        shard.__init__(plan, 0)

    buffer = sharded()
    plan = buffer.storage.client.plan
    buffer.extend(steps(0, 5))
    buffer.save(tmp_path / "run")
    shutil.move(tmp_path / "run", tmp_path / "away")
    on_shard(buffer, 0, restart)
    with pytest.raises(rs.StorageError, match="cannot load its last checkpoint"):
        len(buffer)
    buffer.load(tmp_path / "away")
    on_shard(buffer, 0, restart)
    assert len(buffer) == 5
    buffer.clear()
    on_shard(buffer, 0, restart)
    assert len(buffer) == 0
    assert [loss.checkpoint for loss in buffer.storage.losses()] == [str(tmp_path / "away"), None]


def test_a_restart_before_any_save_is_reported_and_old_batches_update_nothing(sharded):
    def restart(shard):
        vars(shard).clear()
        shard.__init__(plan, 0)

    buffer = sharded(sampler="prioritized", max_age=0.01)
    plan, old = buffer.storage.client.plan, []
    for _ in range(2):
        buffer.clear()
        buffer.extend(steps(0, 15))
        old.append(buffer.sample())
    on_shard(buffer, 0, restart)
    buffer.extend(steps(15, 60))
    buffer.update_priority(old[0], 500.0)
    buffer.update_priority(old[1][old[1]["index"] < 100], 500.0)
    with pytest.warns(RuntimeWarning, match="no checkpoint, and lost 5 rows"):
        assert buffer.priorities().max() == 1


# Writing and reading.


def test_rows_come_back_from_both_nodes(sharded):
    buffer = sharded()
    with pytest.raises(rs.EmptyError):
        buffer.sample()
    buffer.extend(steps(0, 150))
    assert buffer.add(steps(150, 151)[0]) < -1
    assert len(buffer) == buffer.write_count == 151
    assert sorted(ids(buffer[:])) == list(range(151))
    batch = buffer.sample()
    assert_whole(batch)
    assert ids(buffer[batch["index"]]) == ids(batch)
    assert set(buffer.sample(keys=["id"]).keys()) == {"id", "index"}
    nodes = {
        on_shard(buffer, i, lambda _: ray.get_runtime_context().get_node_id()) for i in range(3)
    }
    assert len(nodes) == 2
    for index in (99, 300, -5):
        with pytest.raises(rs.SlotError):
            buffer[index]


def test_a_bad_row_is_refused_at_once_and_a_reused_one_is_copied(sharded):
    buffer, row = sharded(), steps(0, 1)[0]
    buffer.add(row)
    row["id"].fill_(7)
    with pytest.raises(rs.SchemaError, match="observation"):
        buffer.add(row.set("observation", torch.ones(9)))
    with pytest.raises(rs.SchemaError, match="unexpected"):
        copy.deepcopy(buffer).add(steps(1, 2)[0].set("extra", 1))
    assert ids(buffer[:]) == [0]


def test_episodes_stay_whole_across_batches_and_shards_fill_evenly(sharded):
    buffer = sharded(3000, num_envs=3, write_batch=16)
    for start in range(0, 140, 4):
        for writer in range(2):
            numbers = 700 * (3 * writer + torch.arange(3)[:, None]) + torch.arange(start, start + 4)
            buffer.extend(steps_numbered(numbers, episode=7), writer_id=writer)
    expected = [
        list(range(700 * e + i, 700 * e + i + 7)) for e in range(6) for i in range(0, 140, 7)
    ]
    assert episodes(buffer) == expected
    assert np.ptp(buffer.storage.lengths()) <= 21


def test_a_large_batch_goes_through_the_object_store(sharded):
    buffer = sharded(120_000)
    buffer.extend(steps(0, 100_000))
    rows = buffer[:]
    assert_whole(rows)
    assert sorted(ids(rows)) == list(range(100_000))
    assert np.ptp(buffer.storage.lengths()) <= 40
    assert_whole(buffer.sample(10_000))


def test_env_ids_and_end_episodes(sharded):
    buffer = sharded(num_envs=2)
    buffer.add(steps_numbered(torch.tensor([0, 10])))
    buffer.add(steps_numbered(torch.tensor([11])), env_ids=[1])
    buffer.end_episodes([0])
    buffer.add(steps_numbered(torch.tensor([1, 12])))
    assert episodes(buffer) == [[0], [1], [10, 11, 12]]
    with pytest.raises(rs.ConfigError, match="env_ids"):
        buffer.end_episodes([2])
    with pytest.raises(rs.SchemaError, match="2 environments"):
        buffer.add(steps(0, 3))


def test_rows_without_episodes_spread_and_keep_their_container(sharded):
    buffer = sharded(collate_fn=lambda rows: {"x": np.stack([row["x"] for row in rows])})
    buffer.extend({"x": np.arange(120)})
    assert buffer.storage.lengths() == [40, 40, 40]
    batch = buffer.sample()
    assert isinstance(batch["index"], np.ndarray)
    assert buffer[batch["index"]]["x"].tolist() == batch["x"].tolist()


@pytest.mark.parametrize("storage", ["list", "memmap", "compressed"])
def test_any_storage_with_text_and_ragged_fields(sharded, tmp_path, storage):
    place = {"path": tmp_path / "live"} if storage == "memmap" else {}
    buffer = sharded(storage=storage, schema=RAGGED, **place)
    buffer.extend(varied(0, 30))
    assert_whole(buffer.sample())
    buffer.save(tmp_path / "saved")
    assert "live" not in (tmp_path / "saved/manifest.json").read_text()
    local = rs.load(tmp_path / "saved", storage="tensor")
    assert_whole(local[:])
    assert episodes(local) == episodes(buffer) == [list(range(i, i + 5)) for i in range(0, 30, 5)]


def test_an_idle_clients_rows_arrive(sharded):
    buffer = sharded(write_delay=0.01)
    other = copy.deepcopy(buffer)
    other.extend(steps(0, 5))
    while len(buffer) < 5:
        time.sleep(0.01)


def test_a_copy_finds_the_rows_that_were_added_before_it(sharded):
    buffer = sharded(write_delay=60)
    buffer.extend(steps(0, 5))
    assert len(ray.get(ray.put(buffer))) == 5


def test_a_failed_write_reaches_the_caller_and_breaks_its_episode(sharded):
    def fail_once(shard):
        def write(*_):
            del shard.buffer.storage.write
            raise OSError("No space left on device")

        shard.buffer.storage.write = write

    buffer, rows = sharded(), steps(0, 9, episode=100)
    buffer.extend(rows[:3])
    buffer.storage.flush()
    on_shard(buffer, 0, fail_once)
    buffer.extend(rows[3:6])
    with pytest.raises(rs.StorageError, match=r"3 rows to shard 0.*No space"):
        buffer.storage.flush()
    buffer.extend(rows[6:])
    assert episodes(buffer) == [[0, 1, 2], [6, 7, 8]]


def test_a_repeated_message_counts_once_and_an_early_one_waits(sharded):
    buffer = sharded(write_batch=1)
    delivery = buffer.storage.outbox.delivery
    buffer.add(steps(0, 1)[0])
    (message,) = delivery._queues[0]
    delivery._submit(0, message, first=True)
    assert len(buffer) == 1
    message.number = 5
    delivery._submit(0, message, first=False)
    assert ray.get(message.ref) is None


# Drawing.


def test_uniform_draws_from_unequal_shards(sharded):
    fill_unevenly(buffer := sharded())
    drawn = draws(buffer)
    assert_frequencies(drawn["id"], torch.ones(sum(SIZES)))
    # Each batch is a fair draw by itself, and not only the round that it came in.
    from_largest = (drawn["id"] >= 40).view(-1, 64).sum(1).double()
    assert from_largest.var() == pytest.approx(64 * 2 / 9, rel=0.4)


@pytest.mark.parametrize(
    "sampler", [PRIORITIZED, {"type": "slice", "length": 8, "starts": PRIORITIZED}]
)
def test_prioritized_draws_and_weights(sharded, sampler):
    fill_unevenly(buffer := sharded(sampler=sampler))
    priorities = torch.cat([torch.linspace(20, 90, 10), torch.linspace(0.2, 1, 30), torch.ones(80)])
    buffer.update_priority(slots_of(buffer), priorities)
    buffer.sampler.beta = 0.8
    masses, drawn = (priorities.double() + 1e-8) ** 0.7, draws(buffer)
    if "length" in sampler:
        assert (drawn["id"].diff() == 1).all()
        drawn = drawn[:, 0]
        for end in np.cumsum(SIZES):
            masses[end - 7 : end] = 0
    assert_frequencies(drawn["id"], masses)
    expected = (masses[masses > 0].min() / masses[drawn["id"]]) ** 0.8
    torch.testing.assert_close(drawn["priority_weight"], expected.float())


def test_weights_undo_the_odds_of_outdated_masses(sharded):
    fill_unevenly(
        buffer := sharded(sampler={"type": "prioritized", "alpha": 1, "beta": 1}, max_age=60)
    )
    buffer.sample()
    buffer.update_priority(torch.arange(10), 1000.0)
    buffer.storage.outbox.flush()
    drawer = buffer.storage.drawer
    _, info = drawer._collect(drawer._ask(1)).deal()
    assert 0 < (info["index"] < 10).mean() < 0.3
    np.testing.assert_allclose(info["priority_weight"], 1)


def test_slices_are_uniform_over_their_starts(sharded):
    fill_unevenly(buffer := sharded(sampler={"type": "slice", "length": 20, "pad": True}))
    drawn, starts = draws(buffer), torch.zeros(sum(SIZES))
    starts[0] = starts[10:21] = starts[40:101] = 1
    assert_frequencies(drawn["id"][:, 0], starts)
    assert torch.equal(drawn["mask"], drawn["index"] >= 0)
    assert drawn["mask"][drawn["id"][:, 0] == 0].sum(1).unique().tolist() == [10]


def test_n_step_matches_a_local_buffer(sharded):
    buffers = sharded(n_step=3, gamma=0.5, write_batch=7), make_buffer(60, n_step=3, gamma=0.5)
    results = []
    for buffer in buffers:
        for rows in steps(0, 60).split(4):
            buffer.extend(rows)
        batch = buffer.sample(2000).exclude("index")
        results.append(batch[np.unique(batch["id"], return_index=True)[1]])
    assert (results[0] == results[1]).all()


def test_tickets_take_first_priorities_and_stale_updates_are_dropped(sharded):
    buffer = sharded(30, sampler=PRIORITIZED)
    buffer.update_priority(buffer.extend(steps(0, 30)), torch.arange(30) + 1)
    assert by_id(buffer) == {i: i + 1 for i in range(30)}
    with pytest.raises(rs.SlotError, match="ticket"):
        copy.deepcopy(buffer).update_priority(buffer.add(steps(30, 31)[0]), 1.0)
    old = buffer.sample()
    buffer.extend(steps(31, 100))
    new = buffer.sample(1)
    buffer.update_priority(old, 500.0)
    buffer.update_priority(new, 0.5)
    assert {i: p for i, p in by_id(buffer).items() if p in (500, 0.5)} == {new["id"].item(): 0.5}


def test_a_client_samples_its_own_writes(sharded):
    buffer = sharded(max_age=60)
    buffer.extend(steps(0, 1))
    draws(buffer, 20)
    buffer.extend(steps(1, 2))
    assert set(ids(buffer.sample())) == {0, 1}


@pytest.mark.parametrize("prefetch", [None, 2])
def test_no_client_serves_rows_from_before_a_load_or_clear(sharded, tmp_path, prefetch):
    buffer = sharded(prefetch=prefetch)
    buffer.extend({"other": torch.ones(9)})
    buffer.save(tmp_path)
    buffer.close()
    buffer = sharded(prefetch=prefetch)
    reader = copy.deepcopy(buffer)
    buffer.extend(steps(0, 30))
    buffer.storage.flush()
    draws(reader, 10)
    buffer.clear()
    with pytest.raises(rs.EmptyError):
        reader.sample()
    buffer.extend(steps(0, 30))
    draws(buffer, 10), draws(reader, 10)
    buffer.load(tmp_path)
    assert "other" in buffer.sample()
    assert "other" in reader.sample()
    reader.close()


# Checkpoints.


def test_a_checkpoint_loads_sharded_and_whole(sharded, tmp_path):
    buffer = sharded(60, sampler=PRIORITIZED, draw_ahead=0)
    for rows in steps(0, 100).split(5):
        buffer.update_priority(buffer.extend(rows), rows["id"] + 1)
    buffer.sampler.beta = 0.9
    buffer.save(tmp_path / "run", wait=False).result()
    expected = by_id(buffer), episodes(buffer)
    following = buffer.sample()
    buffer.load(tmp_path / "run")
    buffer.update_priority(following, 999.0)
    assert by_id(buffer) == expected[0]
    buffer.close()
    with rs.load(tmp_path / "run") as again:
        assert (again.sample() == following).exclude("write_id").all()
        assert (by_id(again), episodes(again)) == expected
    local = rs.load(tmp_path / "run", storage="tensor")
    assert (by_id(local), episodes(local), local.sampler.beta) == (*expected, 0.9)


def test_a_clear_never_empties_a_background_save(sharded, tmp_path, monkeypatch):
    def late(saver, *arguments):
        delay()
        return save_shards(saver, *arguments)

    buffer, save_shards = sharded(max_age=0.01), _Saver.save_shards
    monkeypatch.setattr(_Saver, "save_shards", late)
    buffer.extend(steps(0, 30))
    delay = partial(time.sleep, 0.1)
    saving = buffer.save(tmp_path, wait=False)
    buffer.clear()
    saving.result()
    buffer.extend(steps(0, 5))
    delay = copy.deepcopy(buffer).clear  # Another client cannot know to wait.
    with pytest.raises(rs.StorageError, match="cleared during the save"):
        buffer.save(tmp_path)
    assert rs.verify(tmp_path).length == 30


def test_saves_to_s3_are_incremental(sharded, s3):
    buffer = sharded(3000)
    for start, stop in ((0, 2000), (2000, 2150)):
        buffer.extend(steps(start, stop))
        buffer.save(s3.url, storage_options=s3.storage_options)
    folder = formats.Location.of(s3.url, s3.storage_options) / "shards/0/segments"
    sizes = [sum((folder / n).listing().values()) for n in sorted(folder.listing()) if "rows" in n]
    assert sizes[1] < sizes[0] / 4
    assert len(rs.load(s3.url, storage="tensor", storage_options=s3.storage_options)) == 2150


def test_repeated_failed_saves_leave_the_committed_one(sharded, tmp_path, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    buffer = sharded(30)
    buffer.extend(steps(0, 30))
    buffer.save(tmp_path)
    for attempt in range(4):
        buffer.extend(steps(30, 90))
        with monkeypatch.context() as patch:
            if attempt % 2:
                patch.setattr("replaystore._checkpoint.catalog.commit_catalog", die)
                with pytest.raises(KeyboardInterrupt):
                    buffer.save(tmp_path)
            else:
                lock = formats.Location.of(tmp_path / "shards/1/.save.lock")
                with lock.locked(), pytest.raises(rs.StorageError, match="in progress"):
                    buffer.save(tmp_path)
        assert sorted(ids(rs.load(tmp_path, storage="tensor")[:])) == list(range(30))
    for _ in range(3):
        buffer.save(tmp_path, keep=2)
    assert len(rs.verify(tmp_path).versions) == 2
    assert len(rs.inspect(tmp_path / "shards/0").versions) == 3


def test_a_refused_load_changes_nothing(sharded, tmp_path):
    buffer = sharded(30)
    buffer.extend(steps(0, 30))
    buffer.save(tmp_path / "run")
    with pytest.raises(rs.ConfigError, match="continue episodes"):
        buffer.load(tmp_path / "run", continue_episodes=True)
    rs.convert(tmp_path / "run", tmp_path / "plain")
    with pytest.raises(rs.ConfigError, match="not a sharded"):
        buffer.load(tmp_path / "plain")
    next((tmp_path / "run/shards/2").glob("segments/*rows/*")).write_bytes(b"x")
    with pytest.raises(rs.CorruptionError, match="shards/2"):
        buffer.load(tmp_path / "run")
    assert sorted(ids(buffer[:])) == list(range(30))
    assert_whole(buffer.sample())
    buffer.close()
    with pytest.raises(rs.ConfigError, match="has 3 shards"):
        sharded(shards=2).load(tmp_path / "run")


def test_what_cannot_be_right_is_refused(sharded, tmp_path):
    for options, reason in [
        ({"sampler": "without_replacement"}, "odds"),
        ({"writer": {"type": "top_k", "key": "id"}}, "round_robin"),
        ({"storage": {"type": "memmap", "path": "x"}}, "give path"),
        ({"storage": {"type": "tensor", "colour": 1}}, "colour"),
    ]:
        with pytest.raises(rs.ConfigError, match=reason):
            sharded(**options)
    buffer = sharded()
    buffer.extend(steps(0, 5))
    ensemble = rs.ReplayBuffer({"type": "ensemble", "members": [buffer]})
    for call, reason in [
        (buffer.state_dict, "state_dict"),
        (lambda: buffer.__setitem__(0, steps(0, 1)[0]), "assigned"),
        (lambda: buffer.save(tmp_path, "flat"), "native"),
        (lambda: ensemble.save(tmp_path), "by itself"),
        (lambda: rs.ReplayBuffer(buffer.storage, sampler="prioritized"), "another sampler"),
        (lambda: (buffer.register_save_hook("flat"), buffer.save(tmp_path)), "Hooks"),
    ]:
        with pytest.raises(rs.ConfigError, match=reason):
            call()
    with pytest.raises(rs.StorageError, match="not visible"):
        copy.deepcopy(rs.ReplayBuffer(buffer.storage)).save("memory://ray-shards")


# The manual, other processes and the example.


def test_the_manual_runs(reused_actors, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/scaling.md").read_text(), re.M | re.S)
    exec(blocks[0], {"__name__": "__main__"})


def test_tasks_write_to_the_same_shards(sharded):
    def collect(buffer, rows):
        with buffer:
            for row in rows:
                buffer.add(row)

    buffer, task = sharded(write_batch=3), ray.remote(collect)
    for start in (0, 20):
        ray.get(task.remote(buffer, steps(start, start + 20)))
    assert episodes(buffer) == [list(range(i, i + 5)) for i in range(0, 40, 5)]


def test_a_task_that_ends_with_its_worker_loses_no_rows(sharded):
    def collect(buffer):  # It forgets to close.
        buffer.extend({"id": torch.arange(5)})

    buffer = sharded(write_delay=60)
    ray.get(ray.remote(max_calls=1)(collect).remote(buffer))
    assert len(buffer) == 5


def test_the_apex_example_learns(reused_actors, tmp_path):
    example = runpy.run_path(str(ROOT / "examples/apex.py"))
    returns = example["train"](actors=1, shards=2, rounds=30, checkpoint=tmp_path)
    assert max(returns) > 50 > 20 > returns[0]
    assert rs.verify(tmp_path).length > 1000


def test_closing_the_original_stops_the_shards(sharded, reused_actors):
    buffer = sharded()
    other, board = copy.deepcopy(buffer), buffer.storage.client.board
    buffer.extend(steps(0, 5))
    reused_actors.undo()  # So this test comes last.
    buffer.close()
    assert board.get("schema") is None
    with pytest.raises(rs.StorageError, match="closed"):
        other.sample()
