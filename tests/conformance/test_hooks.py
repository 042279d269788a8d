import pytest
from conformance.small_plugins import SharedObservations

from replaystore.testing import HookSuite


class TestSharedObservations(HookSuite):
    # Only a registered hook's later saves are incremental.
    @pytest.fixture(params=["instance", "registered"])
    def hook(self, request, register):
        if request.param == "registered":
            return register("hook", SharedObservations)
        return SharedObservations()


class TestBuiltIn(HookSuite):
    @pytest.fixture(params=["flat", "nested"])
    def hook(self, request):
        return request.param
