"""Damaged files, failed saves and wrong places never yield wrong rows."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

import replaystore as rs
from replaystore.testing._cases import mixed
from replaystore.testing._checkpointer.fixtures import CheckpointerFixtures, NewBuffer
from replaystore.testing._compare import Facts, assert_facts, contents, facts, files_under
from replaystore.testing._hooks import Splitting, Watching

# Gives a description of each fault, and the file's content after it: None if it is gone.
Damage = Callable[[bytes], Iterator[tuple[str, bytes | None]]]
_FLIPS_PER_FILE = 24


def _flip(raw: bytes) -> Iterator[tuple[str, bytes | None]]:
    positions = np.linspace(0, len(raw) - 1, min(len(raw), _FLIPS_PER_FILE), dtype=int).tolist()
    for number, position in enumerate(positions):
        changed = bytearray(raw)
        changed[position] ^= 1 << number % 8
        yield f"flipping bit {number % 8} of byte {position}", bytes(changed)


def _shorten(raw: bytes) -> Iterator[tuple[str, bytes | None]]:
    for size in sorted({0, len(raw) // 2, len(raw) - 1}) if raw else ():
        yield f"keeping {size} bytes", raw[:size]


def _delete(raw: bytes) -> Iterator[tuple[str, bytes | None]]:
    yield "the deletion", None


@contextmanager
def _damaged(file: Path, fault: str, content: bytes | None) -> Iterator[None]:
    original = file.read_bytes()
    file.unlink()
    if content is not None:
        file.write_bytes(content)
    try:
        yield
    except Exception as error:
        error.add_note(f"This followed {fault} of {file}.")
        raise
    file.write_bytes(original)


def _state(buffer: rs.ReplayBuffer) -> Facts:
    """The contents, and the slots drawn next, which shows the sampler and the random state."""
    return contents(buffer) | facts([buffer.sample(8)["index"] for _ in range(2)], "draws")


class FaultTests(CheckpointerFixtures):
    @pytest.mark.parametrize("damage", [_flip, _shorten, _delete], ids=["flip", "cut", "delete"])
    def test_damage_gives_the_true_rows_or_names_the_file(
        self, new_buffer: NewBuffer, place: Path, damage: Damage
    ) -> None:
        def new_target() -> rs.ReplayBuffer:
            return new_buffer([90, 91, 92], 40, sampler="without_replacement", seed=1)

        buffer = new_buffer(range(43), 40, sampler="without_replacement")
        buffer.save(place)
        buffer.extend(mixed([43, 44]))  # Damage to a second save must not bring back the first.
        buffer.sample(30)
        buffer.save(place)
        saved, untouched = _state(buffer), _state(new_target())
        files = {file: raw for file, (raw, _) in files_under(place.parent).items()}
        only_file = sum(map(bool, files.values())) == 1  # A lock is an empty file.
        for file, raw in files.items():
            for fault, content in damage(raw):
                with _damaged(file, fault, content):
                    target, before = new_target(), files_under(place.parent)
                    gone = only_file and content is None
                    failure = self._load(target, place, gone)
                    assert_facts(_state(target), saved if failure is None else untouched)
                    if failure is not None:
                        assert gone or file.name in str(failure)
                        with pytest.raises(type(failure)):
                            rs.verify(place)
                    assert files_under(place.parent) == before

    @staticmethod
    def _load(target: rs.ReplayBuffer, place: Path, may_be_absent: bool) -> Exception | None:
        try:
            target.load(place)
        except rs.CorruptionError as error:
            return error
        except rs.CheckpointNotFoundError as error:
            assert may_be_absent, "a damaged checkpoint was taken for no checkpoint"
            return error
        return None

    def test_damage_leaves_a_new_buffer_as_new(self, new_buffer: NewBuffer, place: Path) -> None:
        buffer = new_buffer(range(8), hooks=[Splitting(3)])
        buffer.save(place)
        for file, (raw, _) in files_under(place.parent).items():
            for fault, content in list(_flip(raw))[2::5]:
                with _damaged(file, fault, content):
                    target = new_buffer(hooks=[Splitting(3)])
                    if self._load(target, place, may_be_absent=False) is None:
                        assert_facts(contents(target), contents(buffer))
                    else:
                        assert (len(target), target.storage.schema) == (0, None)

    def test_reading_writes_nothing(self, new_buffer: NewBuffer, place: Path) -> None:
        new_buffer(range(13)).save(place)
        before = files_under(place.parent), sorted(place.parent.rglob("*"))
        rs.verify(place)
        loaded = rs.load(place)
        loaded.extend(mixed(range(20, 30)))
        loaded.close()
        assert (files_under(place.parent), sorted(place.parent.rglob("*"))) == before

    @pytest.mark.parametrize("slot", [0, 7], ids=["at_once", "midway"])
    def test_failed_save_leaves_the_earlier_one(
        self, new_buffer: NewBuffer, place: Path, slot: int
    ) -> None:
        def fill_the_disk(chunk: rs.Columns) -> None:
            if slot in chunk["@slot"]:
                raise OSError(errno.ENOSPC, "No space left on device")

        earlier, later = new_buffer(range(5)), new_buffer(range(30, 43))
        failing = new_buffer(range(20, 28), hooks=[Splitting(1), Watching(fill_the_disk)])
        with pytest.raises(rs.StorageError, match="No space"):
            failing.save(place)
        with pytest.raises((rs.CheckpointNotFoundError, rs.CorruptionError)):
            rs.inspect(place)
        earlier.save(place)
        with pytest.raises(rs.StorageError, match="No space"):
            failing.save(place)
        assert_facts(contents(rs.load(place)), contents(earlier))
        later.save(place)
        assert_facts(contents(rs.load(place)), contents(later))

    def test_kill_during_a_save_leaves_the_earlier_one(
        self, new_buffer: NewBuffer, place: Path, tmp_path: Path
    ) -> None:
        remains: list[Path] = []

        def copy_what_a_kill_would_leave(_: rs.Columns) -> None:
            remains.append(tmp_path / f"killed{len(remains)}" / place.name)
            with suppress(shutil.Error):  # The saver's threads may rename a file meanwhile.
                shutil.copytree(place.parent, remains[-1].parent)

        earlier, later = new_buffer(range(5)), new_buffer(range(30, 43))
        earlier.save(place)
        hooks = [Splitting(3), Watching(copy_what_a_kill_would_leave)]
        new_buffer(range(20, 28), hooks=hooks).save(place)
        assert len(remains) == 3
        for copy in remains:
            assert_facts(contents(rs.load(copy)), contents(earlier))
            later.save(copy)
            assert_facts(contents(rs.load(copy)), contents(later))

    @pytest.mark.parametrize("folder", [False, True], ids=["nothing", "empty_folder"])
    def test_no_checkpoint_is_an_error(
        self, new_buffer: NewBuffer, place: Path, folder: bool
    ) -> None:
        if folder:
            place.mkdir()
        target = new_buffer(range(3))
        before = contents(target)
        for read in (target.load, rs.load, rs.inspect, rs.verify):
            with pytest.raises(rs.CheckpointNotFoundError, match=place.name):
                read(place)
        assert_facts(contents(target), before)
        assert list(place.parent.rglob("*")) == ([place] if folder else [])

    @pytest.mark.parametrize("name", ["", "notes.txt", "manifest.json"], ids=ascii)
    def test_unrelated_files_are_never_harmed(
        self, new_buffer: NewBuffer, place: Path, name: str
    ) -> None:
        (place / name).parent.mkdir(exist_ok=True)
        (place / name).write_text('{"mine": true}')
        buffer, before = new_buffer(range(5)), files_under(place.parent)
        try:
            buffer.save(place)
        except rs.ReplayStoreError:
            assert files_under(place.parent) == before
        else:
            assert before.items() <= files_under(place.parent).items()
            assert_facts(contents(rs.load(place)), contents(buffer))
