from pathlib import Path

import pytest

from .hub_server import hub  # noqa: F401

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The default cache's folder, which is each test's own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("REPLAYSTORE_DATASETS", str(folder))
    return folder


@pytest.fixture
def samples():
    if not SAMPLES.is_dir():
        pytest.skip("the real sample files belong in ../shared/samples, which is absent")
    return SAMPLES
