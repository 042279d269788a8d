from pathlib import Path

import pytest
from walks import write_walks

import replaystore as rs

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


@pytest.fixture(scope="session")
def walks_folder(tmp_path_factory):
    """For tests that leave the files as they are."""
    return write_walks(tmp_path_factory.mktemp("shared") / "walks")


@pytest.fixture
def load_walks(walks_folder):
    return lambda source="walks", **options: rs.load_dataset(source, path=walks_folder, **options)


@pytest.fixture
def refused(cache):
    """Checks that loading fails with this cause, and leaves nothing in the cache."""

    def refused(source, path, match, error=rs.CorruptionError):
        with pytest.raises(error, match=match) as caught:
            rs.load_dataset(source, path=path)
        assert not [file for file in cache.rglob("*") if file.is_file() and file.stat().st_size]
        return str(caught.value)

    return refused
