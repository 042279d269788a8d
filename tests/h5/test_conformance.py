import pytest

import replaystore as rs
from replaystore.testing import CheckpointerSuite, StorageSuite


class TestCheckpointFile(CheckpointerSuite):
    @pytest.fixture
    def checkpointer(self):
        return "h5"

    @pytest.fixture
    def checkpoint_name(self):
        return "run.h5"


class TestPlainCompressedCheckpointInAFolder(CheckpointerSuite):
    @pytest.fixture
    def checkpointer(self):
        return {"type": "h5", "compact": False, "compression": "gzip", "shuffle": True}


class TestStorage(StorageSuite):
    @pytest.fixture
    def make_storage(self):
        return lambda folder, **options: rs.make_storage(
            "h5", path=folder, chunk_bytes=40, **options
        )


class TestTemporaryCompressedStorage(StorageSuite):
    @pytest.fixture
    def make_storage(self):
        return lambda folder, **options: rs.make_storage(
            "h5", compression="lzf", chunk_bytes=24, **options
        )
