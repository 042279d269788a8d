import pytest
from conformance.small_plugins import OneFile

from replaystore.testing import CheckpointerSuite


class TestNative(CheckpointerSuite):
    @pytest.fixture
    def checkpointer(self):
        return "native"


class TestSingleFile(CheckpointerSuite):
    @pytest.fixture
    def checkpointer(self, register):
        return register("checkpointer", OneFile)

    @pytest.fixture
    def checkpoint_name(self):
        return "run.one"
