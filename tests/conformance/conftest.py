import pytest
from hypothesis import Phase, settings

import replaystore as rs
from replaystore._plugins.registry import registry

settings.register_profile("no_shrinking", phases=[Phase.generate])


@pytest.fixture
def register(monkeypatch):
    """`rs.register` for the length of one test. It returns the name."""
    monkeypatch.setattr(registry(), "offers", registry().offers.copy())
    monkeypatch.setattr(registry(), "classes", registry().classes.copy())

    def register(kind, cls):
        rs.register(kind, cls.__name__, cls)
        return cls.__name__

    return register
