import pytest
from conformance.small_plugins import Walks

from replaystore.testing import DatasetSuite


class TestWalks(DatasetSuite):
    @pytest.fixture
    def dataset(self, tmp_path):
        return Walks.record(tmp_path)
