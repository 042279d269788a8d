import pytest

import replaystore as rs
from replaystore.testing import StorageSuite


class TestWithoutAFolder(StorageSuite):
    @pytest.fixture(params=["list", "tensor", "memmap"])
    def make_storage(self, request):
        return lambda folder, **options: rs.make_storage(request.param, **options)


class TestMemmapInANamedFolder(StorageSuite):
    @pytest.fixture
    def make_storage(self):
        return lambda folder, **options: rs.make_storage("memmap", path=folder, **options)
