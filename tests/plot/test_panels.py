"""Bytes, priorities and frames."""

import json
import zlib

import numpy as np
import pytest

import replaystore as rs
from replaystore_plot import plot

from .reading import bars, frames, panels, transitions, words


def test_bytes_of_every_kind_of_field(tmp_path):
    schema = {"tokens": {"shape": [None]}}
    buffer = rs.ReplayBuffer({"type": "compressed", "capacity": 50, "schema": schema})
    texts = ["x" * size for size in range(30)]
    for size, text in enumerate(texts):
        buffer.add({"state": np.zeros(5, "f4"), "tokens": np.arange(size), "text": text})
    buffer.save(tmp_path)
    raw = {
        "state": 600,
        "tokens": 8 * sum(range(30)),
        "text": sum(len(json.dumps(t)) for t in texts),
    }
    raw["all fields, raw"] = sum(raw.values())
    assert bars(panels(plot(buffer))["bytes"]) == raw | {
        "storage, as stored": buffer.storage.nbytes
    }
    axes, size = panels(plot(tmp_path))["bytes"], rs.inspect(tmp_path).size
    assert bars(axes) == raw | {"checkpoint, as stored": size}
    assert "3.48 kB" in words(axes)
    assert "about" not in words(axes)


def test_an_estimate_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr("replaystore_plot._survey._MOST_MEASURED_ROWS", 100)
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": 1000})
    buffer.extend([{"n": np.int8(0), "text": "x" * (row % 2 * 96)} for row in range(1000)])
    buffer.save(tmp_path)
    live, saved = (panels(plot(source))["bytes"] for source in (buffer, tmp_path))
    assert bars(live)["text"] == bars(saved)["text"] == pytest.approx(50_000, rel=0.2)
    assert words(live).count("about") == 2


def test_small_fields_share_a_bar():
    storage = rs.make_storage("tensor", capacity=1)
    storage[0] = {f"f{size}": np.zeros(size, "u1") for size in range(1, 21)}
    drawn = bars(panels(plot(storage))["bytes"])
    assert (drawn["f20"], drawn["11 other fields"], drawn["all fields, raw"]) == (20, 66, 210)


@pytest.mark.parametrize(
    ("values", "note"),
    [
        (np.arange(50.0) + 1, "from 1 to 50; median 25.5"),
        (np.r_[0, 0, np.geomspace(1e-30, 1e100, 48)], "2 at 0, left out"),
        (np.r_[5e-324, np.ones(49)], "median 1"),
        (np.full(50, 3.0), "all are 3"),
        (np.zeros(50), "all are 0"),
    ],
)
def test_priorities(values, note, tmp_path):
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": 80}, sampler="prioritized")
    buffer.update_priority(buffer.extend({"x": np.zeros(50)}), values)
    buffer.save(tmp_path)
    for source in (buffer, tmp_path):
        axes = panels(figure := plot(source))["priorities"]
        counts, edges, _ = axes.patches[0].get_data()
        below = [(values < edge).sum() for edge in edges[:-1]]
        assert counts.tolist() == np.diff([*below, 50]).tolist()
        assert counts.sum() == (48 if "left out" in note else 50)
        assert note in words(axes)
    figure.draw_without_rendering()


FILM = np.random.default_rng(0).integers(0, 256, (2, 40, 20, 24, 3), np.uint8)  # Two environments.


def stack(film, time, depth):
    return film[time - depth + 1 : time + 1]


LAYOUTS = {
    "grey": (lambda film, t: film[t, ..., 0], False),
    "grey with a channel": (lambda film, t: film[t, None, ..., 0], False),
    "channels last": (lambda film, t: film[t], True),
    "channels first, as floats": (lambda film, t: film[t].transpose(2, 0, 1) / 255, True),
    "RGBA": (lambda film, t: np.dstack([film[t], np.full((20, 24), 255, "u1")]), True),
    "stack of 3": (lambda film, t: stack(film, t, 3)[..., 0], False),
    "stack last": (lambda film, t: stack(film, t, 4)[..., 0].transpose(1, 2, 0), False),
    "newest first": (lambda film, t: stack(film, t, 4)[::-1, ..., 0], False),
    "stack of RGB": (lambda film, t: stack(film, t, 3), True),
    "joined RGB": (lambda film, t: np.vstack(stack(film, t, 3).transpose(0, 3, 1, 2)), True),
}


def filmed(storage, observe):
    """Each environment's episode begins at time 4, and is cut in two by a ring of 41 rows."""
    buffer = rs.ReplayBuffer({"capacity": 41, **storage}, num_envs=2)
    for time in range(4, 40):
        pixels = np.stack([observe(film, time) for film in FILM])
        buffer.add(transitions(np.ones((2, 1)), [[time == 39]] * 2, pixels=pixels))
    return buffer


def check_strip(figure, colour):
    axes = panels(figure)["frames"]
    steps = [int(label.get_text().removeprefix("step ")) for label in axes.get_xticklabels()]
    assert steps == list(range(steps[0], steps[0] + 8))
    env = int("episode 1" in words(axes))
    shown = FILM[env, np.array(steps) + 4]
    assert np.array_equal(frames(figure), shown if colour else shown[..., 0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_frames_are_consecutive_steps_of_one_episode(layout):
    observe, colour = LAYOUTS[layout]
    check_strip(plot(filmed({"type": "tensor"}, observe)), colour)


@pytest.mark.parametrize(
    ("storage", "checkpointer"), [("frames", "native"), ("compressed", "flat"), ("frames", "h5")]
)
@pytest.mark.usefixtures("small_chunks")
def test_frames_of_a_checkpoint(storage, checkpointer, tmp_path):
    filmed({"type": storage}, LAYOUTS["stack of 3"][0]).save(tmp_path / "run", checkpointer)
    check_strip(plot(tmp_path / "run"), colour=False)


class Counting:
    calls = 0

    def compress(self, data):
        return zlib.compress(data, 1)

    def decompress(self, data):
        Counting.calls += 1
        return zlib.decompress(data)


def test_only_a_few_rows_are_decompressed(monkeypatch, tmp_path):
    monkeypatch.setattr("replaystore_plot._survey._RECENT_ROWS", 16)
    rs.register("codec", "plot_counting", Counting)
    buffer = rs.ReplayBuffer({"type": "compressed", "capacity": 500, "codec": "plot_counting"})
    pixels = np.zeros((500, 16, 16), "u1")
    buffer.extend(transitions(np.ones((500, 1)), np.arange(500) % 50 == 49, pixels=pixels))
    buffer.save(tmp_path)
    for source in (buffer, tmp_path):
        Counting.calls = 0
        assert len(frames(plot(source))) == 8
        assert 8 <= Counting.calls <= 20


def test_which_field_is_shown():
    storage = rs.make_storage("tensor", capacity=3)
    storage[:] = {"table": np.zeros((3, 17, 64)), "board": np.arange(48.0).reshape(3, 4, 4) - 1}
    assert "frames" not in panels(plot(storage))
    figure = plot(storage, pixel_key="board")
    assert "black is -1 and white is 46" in words(figure)
    assert np.array_equal(frames(figure)[2], np.rint(np.arange(32, 48).reshape(4, 4) / 47 * 255))


def test_images_that_differ_in_size():
    buffer = rs.ReplayBuffer({"type": "compressed", "capacity": 9})
    buffer.add({"image": FILM[0, 0]})
    buffer.add({"image": FILM[0, 1, :17]})
    first, second = frames(plot(buffer))
    assert np.array_equal(first, FILM[0, 0])
    assert np.array_equal(second, FILM[0, 1, :17])
