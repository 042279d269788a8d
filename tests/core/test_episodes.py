import threading

import pytest
import torch
from hypothesis import given, settings, strategies as st
from support import ids, make_buffer, steps
from tensordict import TensorDict

import replaystore as rs


def listed(buffer):
    return [ids(episode) for episode in buffer.episodes()]


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([None, 1, 3]), st.integers(1, 25), st.data())
def test_episodes_match_a_naive_model(num_envs, capacity, data):
    buffer, width = make_buffer(capacity, num_envs=num_envs), num_envs or 1
    episodes, current, count = [], {}, 0
    for _ in range(data.draw(st.integers(1, 8))):
        move = data.draw(st.sampled_from(["add", "extend", "extend", "cut"]))
        envs = list(range(width))
        if num_envs and move != "extend":
            envs = data.draw(st.lists(st.sampled_from(envs), min_size=1, unique=True))
        chosen = {"env_ids": envs} if num_envs else {}
        if move == "cut":
            buffer.end_episodes(**chosen)
            current = {env: episode for env, episode in current.items() if env not in envs}
            continue
        size = len(envs) * (data.draw(st.integers(1, 7)) if move == "extend" else 1)
        done = data.draw(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=size, max_size=size))
        for row, ends in enumerate(done):
            env = envs[row % len(envs)]
            if env not in current:
                episodes.append(current.setdefault(env, []))
            (current.pop(env) if ends else current[env]).append(count + row)
        flat = {"id": torch.arange(count, count + size), ("next", "done"): torch.tensor(done) > 0}
        rows = TensorDict(flat, [size]).reshape(-1, len(envs)).permute(1, 0)
        rows, count = rows if num_envs else rows[0], count + size
        buffer.extend(rows) if move == "extend" else buffer.add(rows[..., 0], **chosen)
    live = [[row for row in episode if row >= count - capacity] for episode in episodes]
    assert listed(buffer) == [episode for episode in live if episode]


def test_assignment_keeps_a_step_in_its_episode_unless_it_ends_it():
    buffer = make_buffer()
    buffer.extend(steps(0, 10))
    buffer[1] = steps(51, 52)[0]
    buffer[7] = steps(54, 55)[0]
    assert listed(buffer) == [[0, 51, 2, 3, 4], [5, 6, 54], [8, 9]]


def test_rows_set_on_the_storage_form_episodes_too():
    storage = rs.make_storage("list")
    storage[:3] = steps(0, 3)
    storage[3:7] = steps(3, 7)
    assert listed(rs.ReplayBuffer(storage)) == [[0, 1, 2, 3, 4], [5, 6]]


def test_done_key_can_be_any_key_but_must_exist():
    rows = {"id": torch.arange(4), "stop": torch.tensor([0.0, 1.0, 0.0, 0.0])}
    custom, default = make_buffer(done_key="stop"), make_buffer()
    for buffer in (custom, default):
        buffer.extend(rows)
    assert listed(custom) == [[0, 1], [2, 3]]
    with pytest.raises(rs.SchemaError, match="done_key"):
        default.episodes()


def test_an_episode_overwritten_since_the_listing_is_an_error():
    buffer = make_buffer()
    buffer.extend(steps(0, 10))
    episodes = buffer.episodes()
    buffer.extend(steps(10, 11))
    assert ids(episodes[-1]) == [5, 6, 7, 8, 9]
    with pytest.raises(rs.SlotError, match="overwritten"):
        list(episodes)


@pytest.mark.parametrize(
    ("goes_on", "expected"), [(False, [[0, 1, 2], [3, 4]]), (True, [[0, 1, 2, 3, 4]])]
)
def test_an_episode_spans_a_load_only_if_the_caller_says_so(tmp_path, goes_on, expected):
    buffer = make_buffer()
    buffer.extend(steps(0, 3))
    buffer.save(tmp_path)
    buffer.load(tmp_path, continue_episodes=goes_on)
    for resumed in (buffer, rs.load(tmp_path, continue_episodes=goes_on)):
        resumed.extend(steps(3, 5))
        assert listed(resumed) == expected


def in_a_thread(call, *arguments, **options):
    thread = threading.Thread(target=call, args=arguments, kwargs=options)
    thread.start()
    thread.join()


def test_a_named_writer_is_the_same_in_any_thread_and_after_a_load(tmp_path):
    buffer = make_buffer(20)
    for time in range(3):
        for name, first in (("left", 0), (7, 100)):
            in_a_thread(buffer.add, steps(first + time, first + time + 1)[0], writer_id=name)
    buffer.save(tmp_path)
    resumed = rs.load(tmp_path, continue_episodes=True)
    resumed.extend(steps(103, 105), writer_id=7)
    resumed.end_episodes(writer_id="left")
    resumed.extend(steps(3, 5), writer_id="left")
    assert listed(resumed) == [[0, 1, 2], [100, 101, 102, 103, 104], [3, 4]]


def test_a_collector_thread_carries_an_episode_through_two_resumes(tmp_path):
    buffer = make_buffer(20)
    for start in (0, 3, 6):
        in_a_thread(buffer.extend, steps(start, start + 3, episode=50))
        buffer.save(tmp_path)
        buffer = rs.load(tmp_path, continue_episodes=True)
    assert listed(buffer) == [list(range(9))]


def test_two_unnamed_writers_are_not_guessed_apart(tmp_path):
    buffer = make_buffer(20)
    buffer.extend(steps(0, 2))
    in_a_thread(buffer.extend, steps(100, 102))
    buffer.save(tmp_path)
    resumed = rs.load(tmp_path, continue_episodes=True)
    resumed.extend(steps(2, 4))
    assert listed(resumed) == [[0, 1], [100, 101], [2, 3]]
