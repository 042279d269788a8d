"""One storage, used by several threads at once."""

import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from replaystore._data.dtypes import Array, Columns
from replaystore.testing._cases import mixed
from replaystore.testing._compare import assert_facts, assert_same, contents
from replaystore.testing._storage.fixtures import NewBuffer, StorageFixtures


class ThreadTests(StorageFixtures):
    @pytest.fixture
    def threads(self) -> Iterator[ThreadPoolExecutor]:
        """Threads that switch often enough to meet inside a read or a write."""
        interval = sys.getswitchinterval()
        sys.setswitchinterval(1e-5)
        try:
            with ThreadPoolExecutor(3) as pool:
                yield pool
        finally:
            sys.setswitchinterval(interval)

    def test_no_row_is_torn_while_a_writer_laps_the_ring(
        self, new_buffer: NewBuffer, threads: ThreadPoolExecutor, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        buffer = new_buffer(64)
        read = buffer.storage.read

        def read_slowly(slots: Array, keys: Sequence[str]) -> Columns:
            columns: Columns = {}
            for key in keys:
                time.sleep(1e-4)  # Gives the writer its chance, even on one busy core.
                columns |= read(slots, [key])
            return columns

        monkeypatch.setattr(buffer.storage, "read", read_slowly)
        writes = [mixed(range(start, start + 24)) for start in range(0, 120, 24)]
        buffer.extend(writes[0])
        reader = threads.submit(lambda: [buffer.sample(8, return_info=True) for _ in range(30)])
        while not reader.done():
            for rows in writes:
                buffer.extend(rows)
        for batch, _ in reader.result():
            assert_same(batch, mixed(batch["id"].tolist()))

    def test_no_row_is_lost_between_writers(
        self, new_buffer: NewBuffer, threads: ThreadPoolExecutor
    ) -> None:
        buffer, rows = new_buffer(90), [mixed(number) for number in range(90)]
        slots = list(threads.map(buffer.add, rows))
        assert_same(buffer[slots], mixed(range(90)))

    def test_background_save_holds_one_moment(self, new_buffer: NewBuffer, tmp_path: Path) -> None:
        buffer, target, later = new_buffer(16), new_buffer(16), mixed(range(20, 40))
        buffer.extend(mixed(range(20)))
        expected = contents(buffer)
        saving = buffer.save(tmp_path / "saved", wait=False)
        buffer.extend(later)
        saving.result()
        target.load(tmp_path / "saved")
        assert_facts(contents(target), expected)
