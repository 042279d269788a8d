"""The command, its files and its errors, and that the source is left alone."""

import subprocess
import sys
import zlib

import numpy as np
import pytest

import replaystore as rs
from replaystore._cli import main
from replaystore_plot import plot

from .reading import bars, episodes, panels, play, words


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": 50}, num_envs=2)
    play(buffer)
    buffer.save("run")
    return buffer


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "magic"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_the_format_follows_the_suffix(run, name, magic, tmp_path):
    run.save(url := f"memory://plot/{name}")
    options = ["--version", "1", "--storage-options", "{}", "--reward-key", "state"]
    assert main(["plot", url, "-o", name, *options]) == 0
    assert (tmp_path / name).read_bytes().startswith(magic)
    assert {path.name for path in tmp_path.iterdir()} == {"run", name}


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("absent -o old.png", "no checkpoint"),
        ("run -o old.png --version 7", "version"),
        ("run -o old.png --pixel-key state", "holds no images"),
        ("run -o old.png --reward-key next", "several fields"),
        ("damaged -o old.png", "damaged"),
        ("run -o old.txt", "must end in"),
        ("run -o absent/new.png", "Cannot write"),
        ("run -o old.png/new.png", "Cannot write"),
        ("run -o folder.png", "not a writable file"),
        ("run -o memory://new.png", "local file"),
    ],
)
def test_bad_input_is_one_line_and_changes_no_file(run, arguments, problem, tmp_path, capsys):
    run.save("damaged")
    largest = max((tmp_path / "damaged").glob("*/*/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    (tmp_path / "folder.png").mkdir()
    for name in ("old.png", "old.txt"):
        (tmp_path / name).write_text("precious")
    before = files_in(tmp_path)
    assert main(["plot", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert problem in line
    assert files_in(tmp_path) == before


def test_a_full_disk_keeps_the_earlier_report(run, small_disk):
    (small_disk / "old.svg").write_text("precious")
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(5 << 20))
    with pytest.raises(rs.StorageError, match="No space"):
        plot(run, small_disk / "old.svg")
    assert (small_disk / "old.svg").read_text() == "precious"
    assert len(list(small_disk.iterdir())) == 2


def test_a_mistake_is_reported_before_the_slow_imports(tmp_path):
    script = (
        "import sys; from replaystore._cli import main;"
        "assert main(['plot', 'absent', '-o', 'a.png']) == 1;"
        "assert not {'torch', 'matplotlib'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)


def test_wrong_sources(run):
    with pytest.raises(rs.ConfigError, match="takes a checkpoint's URL"):
        plot({"type": "tensor"})
    with pytest.raises(rs.ConfigError, match="only to a checkpoint"):
        plot(run, version=1)
    run.close()
    with pytest.raises(rs.StorageError, match="closed"):
        plot(run)


@pytest.mark.filterwarnings("error")
def test_names_are_drawn_as_they_are(tmp_path):
    formula, long = r"$\nonsense{$", "x" * 300
    rows = {formula: np.ones((2, 16, 16), "u1"), "報酬 цена\n": np.ones(2), long: np.ones(2)}
    buffer = rs.ReplayBuffer("list", done_key=long)
    buffer.extend(rows)
    rs.ReplayBuffer({"type": "ensemble", "members": {formula: buffer}}).save(tmp_path / formula)
    figure = plot(tmp_path / formula, tmp_path / "a.pdf", reward_key=formula)
    assert {formula, r"\u5831\u916c цена\n"} < bars(panels(figure)[f"{formula}/bytes"]).keys()
    assert figure.canvas.manager is None  # Which pyplot would have given it.


def test_the_source_is_left_alone(tmp_path):
    def make(name):
        storage = {"type": "memmap", "capacity": 50, "path": tmp_path / name}
        buffer = rs.ReplayBuffer(storage, sampler="prioritized", num_envs=2, seed=0)
        play(buffer, turns=10)
        buffer.update_priority(buffer.sample(8), np.arange(8.0))
        play(buffer, turns=5)
        return buffer

    with make("plotted") as plotted, make("twin") as twin:
        plot(plotted)
        for _ in range(3):
            assert np.array_equal(plotted.sample(8)["index"], twin.sample(8)["index"])
        plotted.save(tmp_path / "run")
        before = files_in(tmp_path)
        plot(tmp_path / "run")
        assert files_in(tmp_path) == before


class Scale:
    def __call__(self, batch):
        return batch

    def state_dict(self):
        return {"factor": 2}


class First:
    def sample(self, storage, batch_size, rng):
        return rs.Draw(np.zeros(batch_size, np.int64))


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_needs_no_code_that_only_sampling_used(tmp_path):
    options = {"sampler": First(), "transform": Scale(), "collate_fn": list, "num_envs": 2}
    buffer = rs.ReplayBuffer({"type": "tensor", "capacity": 50}, **options)
    expected = play(buffer)
    buffer.save(tmp_path)
    assert episodes(figure := plot(tmp_path)) == expected
    assert "First sampler (not loaded)" in words(figure)


def test_a_checkpoint_that_needs_code_says_what_to_do(tmp_path):
    codec = (zlib.compress, zlib.decompress)
    buffer = rs.ReplayBuffer({"type": "compressed", "capacity": 5, "codec": codec})
    buffer.add({"x": np.ones(3)})
    buffer.save(tmp_path / "codec")
    with pytest.raises(rs.ConfigError, match=r"Open it with rs\.load"):
        plot(tmp_path / "codec")
    buffer = rs.ReplayBuffer("list")
    buffer.add({1, 2})
    buffer.save(tmp_path / "objects", allow_pickle=True)
    with pytest.raises(rs.ConfigError, match="allow_pickle"):
        plot(tmp_path / "objects")
    assert "1 row ·" in words(plot(tmp_path / "objects", allow_pickle=True))
