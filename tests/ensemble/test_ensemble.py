import itertools
import pickle
from collections import namedtuple

import numpy as np
import pytest
import torch
from support import (
    RAGGED,
    assert_frequencies,
    assert_whole,
    die_at_file_operation,
    fork,
    ids,
    join,
    make_buffer,
    steps,
    varied,
)
from tensordict import TensorDict

import replaystore as rs

Pair = namedtuple("Pair", "left right")


def offline_rows(rows=None, **options):
    storage = rs.make_storage("memmap", capacity=20, **options)
    storage[:] = steps(1000, 1020) if rows is None else rows
    return storage


def mixed(mix=None, offline=None, **options):
    members = {
        "offline": {"storage": offline_rows(), "read_only": True, **(offline or {})},
        "online": {"type": "tensor", "capacity": 50},
    }
    buffer = rs.ReplayBuffer(
        {"type": "ensemble", "members": members, **(mix or {})}, seed=0, **options
    )
    buffer.extend(steps(0, 10))
    return buffer


class Scale(torch.nn.Module):
    def __init__(self, factor=1.0):
        super().__init__()
        self.register_buffer("factor", torch.tensor(factor))

    def forward(self, batch):
        return batch.set("observation", batch["observation"] * self.factor)


def test_fixed_shares_hold_in_every_batch():
    buffer = mixed({"shares": {"offline": 0.5, "online": 0.5}})
    for _ in range(20):
        batch = buffer.sample(16)
        assert_whole(batch)
        assert batch["member"].tolist() == [0] * 8 + [1] * 8 == (batch["id"] < 1000).tolist()
        assert ids(buffer[batch["index"]]) == ids(batch)
    buffer.storage.set_mix(shares=[1, 2])
    counts = torch.stack([buffer.sample(4)["member"].sum() for _ in range(600)])
    assert_frequencies(counts, [0, 0, 1, 2])  # 8/3 rounds up twice as often as down.


@pytest.mark.parametrize(("mix", "expected"), [({}, [1, 1]), ({"weights": [1, 4]}, [1, 8])])
def test_weights_choose_the_member_of_each_row(mix, expected):
    index = mixed(mix).sample(30_000)["index"]
    assert_frequencies(index, [expected[0]] * 20 + [expected[1]] * 10)


def test_an_empty_member_is_passed_over_by_weights_but_not_by_shares():
    buffer = mixed({"weights": [1, 1]})
    buffer.clear()
    assert (len(buffer), min(ids(buffer.sample(50)))) == (20, 1000)
    buffer.storage.set_mix(shares=[1, 1])
    with pytest.raises(rs.EmptyError, match="'online'"):
        buffer.sample(2)


def test_writes_go_to_one_member():
    buffer = mixed()
    assert buffer.add(steps(10, 11)[0]) == 30
    buffer[[20, -1]] = steps(70, 72)
    assert ids(buffer.members["online"][:]) == [70, *range(1, 10), 71]
    for write in (lambda: buffer.__setitem__(0, steps(0, 1)[0]), buffer.members["offline"].clear):
        with pytest.raises(rs.ReadOnlyError):
            write()
    both = {"type": "ensemble", "members": ["list", "list"]}
    with pytest.raises(rs.ConfigError, match="write_to"):
        rs.ReplayBuffer(both).add("row")
    routed = rs.ReplayBuffer(both | {"write_to": 1})
    routed.add("second")
    routed.members["0"].add("first")
    assert routed[:] == list(routed.storage) == ["first", "second"]
    assert set(routed.sample(30)) == {"first", "second"}


def test_slots_keep_their_numbers_while_members_fill():
    first, second = make_buffer(10), make_buffer(10)
    storage = rs.make_storage("ensemble", members=[first, second])
    first.extend(steps(0, 2))
    second.extend(steps(50, 53))
    assert (len(storage), ids(storage[:]), ids(storage[1:4])) == (
        5,
        [0, 1, 50, 51, 52],
        [1, 50, 51],
    )
    assert ids(storage[[11, 0, -1]]) == [51, 0, 52]
    assert ids(storage[np.arange(5) % 2 == 0]) == [0, 50, 52]
    assert storage.contains([1, 2, 10, 13, -1]).tolist() == [True, False, True, False, False]
    with pytest.raises(rs.SlotError, match="Slot 2 holds no row"):
        storage[2]


def test_each_member_has_its_own_transform():
    def rename(batch):
        return batch.rename_key_("obs", "observation")

    rows = steps(1000, 1020).rename_key_("observation", "obs")
    with pytest.raises(rs.SchemaError, match=r"'offline' gives.*'obs'.*transform"):
        mixed(offline={"storage": offline_rows(rows)}).sample(50)
    buffer = mixed(offline={"storage": offline_rows(rows), "transform": rename})
    for batch in (buffer.sample(50), buffer[:], torch.cat(list(buffer.episodes()))):
        assert_whole(batch)
    assert ids(buffer.episodes()[-1]) == [5, 6, 7, 8, 9]
    doubles = steps(1000, 1020).apply(lambda x: x.double() if x.is_floating_point() else x)
    with pytest.raises(rs.SchemaError, match="float64"):
        mixed(offline={"storage": offline_rows(doubles)}).sample(50)


@pytest.mark.parametrize(
    "make",
    [
        lambda numbers: numbers,
        lambda numbers: torch.from_numpy(numbers),
        lambda numbers: Pair(
            numbers, {"text": [str(n) for n in numbers], "more": [numbers, numbers]}
        ),
    ],
)
def test_any_container_is_joined(make):
    members = [make_buffer(), make_buffer()]
    for member, numbers in zip(members, np.arange(20).reshape(2, 10), strict=True):
        member.extend(make(numbers))
    batch, info = rs.ReplayBuffer(
        {"type": "ensemble", "members": members, "shares": [3, 5]}
    ).sample(8, return_info=True)
    assert repr(batch) == repr(make(np.asarray(info["index"].tolist())))


def test_text_and_ragged_fields_are_joined():
    members = [make_buffer(10, kind, RAGGED) for kind in ("list", "memmap")]
    members[0].extend(varied(0, 10))
    members[1].extend(varied(10, 20))
    ensemble = {
        "type": "ensemble",
        "members": [member.storage for member in members],
        "shares": [1, 1],
    }
    assert_whole(rs.ReplayBuffer(ensemble).sample(12))
    windows = rs.ReplayBuffer(ensemble, sampler={"type": "slice", "length": 3}).sample(4)
    assert windows["member"][:, 0].tolist() == [0, 0, 1, 1]
    for window in windows.unbind(0):
        assert_whole(window)


def test_members_take_the_buffers_sampler_and_n_step():
    assert (mixed(sampler={"type": "slice", "length": 3}).sample(40)["id"].diff() == 1).all()
    batch = mixed(n_step=3).sample(40)
    assert torch.equal(batch["steps_to_next_obs"][:, 0], (5 - batch["id"] % 5).clamp(max=3))
    epochs = mixed({"shares": [1, 1]}, sampler="without_replacement", batch_size=8)
    drawn = torch.cat([batch["index"] for batch in itertools.islice(epochs, 5)])
    assert torch.bincount(drawn).tolist() == [1] * 20 + [2] * 10


def test_priorities_reach_the_member_that_a_row_came_from():
    sampler = {"type": "prioritized", "alpha": 1, "eps": 0}
    buffer = mixed({"shares": [1, 1]}, sampler=sampler)
    batch = buffer.sample(1000)
    buffer.update_priority(batch, batch["id"] % 2 + 1)
    assert buffer.priorities().tolist() == [1, 2] * 15
    buffer.sampler.beta = 1
    assert buffer.sample(100)["priority_weight"].unique().tolist() == [0.5, 1]
    partly = mixed({"shares": [1, 1]}, {"sampler": "uniform"}, sampler=sampler)
    batch = partly.sample(400)
    partly.update_priority(batch, 3.0)
    assert partly.members["online"].priorities().tolist() == [3] * 10


@pytest.mark.parametrize("checkpointer", ["native", "flat", "nested", "memmap", "h5"])
def test_one_checkpoint_holds_all_members_and_their_state(tmp_path, checkpointer):
    buffer = mixed({"weights": [1, 1]}, {"transform": Scale(3.0)}, sampler="prioritized")
    buffer.update_priority(buffer.sample(9), torch.arange(9.0))
    buffer.storage.set_mix(shares=[1, 3])
    buffer.save(tmp_path / "run", checkpointer)
    assert (rs.verify(tmp_path / "run").members, rs.inspect(tmp_path / "run").length) == (
        ["offline", "online"],
        30,
    )
    with pytest.raises(rs.ConfigError, match="transform Scale"):
        rs.load(tmp_path / "run")
    rs.convert(tmp_path / "run", tmp_path / "copy")
    rebuilt = rs.load(tmp_path / "copy", storage={"members": {"offline": {"transform": Scale()}}})
    refilled = mixed(offline={"transform": Scale()}, sampler="prioritized")
    refilled.load(tmp_path / "run")
    for resumed in (buffer, rebuilt, refilled):
        resumed.sampler.beta = 1
        resumed.extend(steps(10, 15))
    expected = buffer.sample(40)
    assert (rebuilt.sample(40) == expected).all()
    assert (refilled.sample(40) == expected).all()


def test_an_unchanged_member_is_not_saved_again(tmp_path):
    buffer = mixed()
    buffer.save(tmp_path)
    buffer.extend(steps(10, 11))
    buffer.save(tmp_path)
    assert [path.name[:6] for path in tmp_path.glob("segments/*main.0-rows")] == ["000001"]
    assert ids(rs.load(tmp_path)[:]) == ids(buffer[:])


def test_a_killed_save_leaves_all_members_at_one_moment(tmp_path):
    buffer = rs.ReplayBuffer({"type": "ensemble", "members": ["list", "list"]})
    for point in itertools.count(0, 3):
        buffer.save(tmp_path)
        for member in buffer.members.values():
            member.add(point)
        killed = join(
            fork(lambda point=point: (die_at_file_operation(point), buffer.save(tmp_path)))
        )
        first, second = (member[:] for member in rs.load(tmp_path).members.values())
        assert first == second
        assert len(first) in (point // 3, point // 3 + 1)
        if not killed:
            break
    assert point > 20


def test_damage_to_one_member_changes_none(tmp_path):
    mixed().save(tmp_path)
    target = mixed()
    target.extend(steps(10, 12))
    next(tmp_path.glob("segments/*main.1-rows/*")).unlink()
    with pytest.raises(rs.CorruptionError):
        target.load(tmp_path)
    assert len(target) == 32
    with pytest.raises(rs.ConfigError, match="an ensemble of"):
        make_buffer().load(tmp_path)


def test_a_config_chooses_it_and_processes_share_it(tmp_path):
    offline_rows(path=tmp_path / "offline").close()
    (tmp_path / "run.yaml").write_text(f"""
        batch_size: 8
        storage:
          type: ensemble
          shares: {{offline: 1, online: 1}}
          members:
            offline: {{storage: {{type: memmap, path: {tmp_path}/offline}}, read_only: true}}
            online: {{type: memmap, capacity: 1e3}}
    """)
    with rs.from_config(tmp_path / "run.yaml") as buffer:
        pickled = pickle.dumps(buffer)
        join(fork(lambda: pickle.loads(pickled).extend(steps(7, 8))))
        batch = buffer.sample()
        assert isinstance(batch, TensorDict)
        assert ids(batch)[4:] == [7] * 4
        buffer.save(tmp_path / "saved")
    assert "offline}" not in (manifest := (tmp_path / "saved/manifest.json").read_text())
    assert str(tmp_path) not in manifest


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"members": []}, "members"),
        ({"weights": [1]}, "a number for each"),
        ({"shares": {"0": 1, "two": 1}}, "a number for each"),
        ({"weights": [1, 1], "shares": [1, 1]}, "not both"),
        ({"weights": [0, 0]}, "above zero"),
        ({"weights": [-1, 2]}, "weights"),
        ({"write_to": "nowhere"}, "write_to"),
        ({"members": [{"storage": "list", "readonly": True}]}, "read_only"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(rs.ConfigError, match=cause):
        rs.make_storage("ensemble", **{"members": ["list", "list"]} | options)


def test_a_member_that_is_a_buffer_must_agree_with_the_ensemble():
    ensemble = {"type": "ensemble", "members": [make_buffer(n_step=3)]}
    assert rs.ReplayBuffer(ensemble, n_step=3).members["0"].settings.n_step == 3
    for options in ({"n_step": 2}, {"sampler": "prioritized"}):
        with pytest.raises(rs.ConfigError, match="keeps its own"):
            rs.ReplayBuffer(ensemble, **options)


def test_later_changes_reach_copies_and_overrides_beat_the_checkpoint(tmp_path):
    buffer = mixed({"shares": [1, 1]})
    buffer.save(tmp_path)
    assert rs.load(tmp_path, storage={"weights": [0, 1]}).sample(20)["member"].all()
    buffer.members["online"].append_transform(Scale(0.0))
    for reader in (buffer, buffer.storage, pickle.loads(pickle.dumps(buffer))):
        assert not reader[25]["observation"].any()
