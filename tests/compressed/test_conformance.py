import pytest

import replaystore as rs
from replaystore.testing import StorageSuite


class TestCompressed(StorageSuite):
    @pytest.fixture
    def make_storage(self):
        return lambda folder, **options: rs.make_storage("compressed", **options)


class TestFrames(StorageSuite):
    @pytest.fixture(params=["memory", "disk"])
    def make_storage(self, request, monkeypatch):
        # So that the suite's small fields are kept as frames too.
        monkeypatch.setattr(
            "replaystore_compressed._stacks.holds_pixels",
            lambda field: field.kind == "tensor" and field.row_bytes > 0,
        )
        on_disk = request.param == "disk"
        return lambda folder, **options: rs.make_storage(
            "frames", path=folder if on_disk else None, **options
        )
