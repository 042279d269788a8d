from collections.abc import Callable

import pytest

import replaystore as rs
from replaystore.testing import StorageSuite


class TestSqliteStorage(StorageSuite):
    @pytest.fixture
    def make_storage(self) -> Callable[..., rs.BaseStorage]:
        return lambda folder, **options: rs.make_storage("sqlite", **options)
