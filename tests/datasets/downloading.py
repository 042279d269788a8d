"""Fixtures for downloads from loopback servers."""

import random
import time

import pytest

import replaystore as rs
from replaystore_datasets import Place
from replaystore_datasets._downloads import Downloads

SIZE = 40_000
NAME = "$a$ (1).bin"
DATA, OTHER = (random.Random(seed).randbytes(SIZE) for seed in range(2))
both = pytest.mark.parametrize("remote", ["http", "hub"], indirect=True)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("replaystore_datasets._retries._FIRST_PAUSE", 0.0001)


@pytest.fixture
def served(tmp_path):
    (folder := tmp_path / "served").mkdir()
    (folder / NAME).write_bytes(DATA)
    return folder


@pytest.fixture
def remote(request, hub, served):
    on_hub = getattr(request, "param", "http") == "hub"
    return Place(hub.publish("owner/name", served) if on_hub else hub.serve(served))


@pytest.fixture
def fetch(cache):
    """Each call is a new run."""

    def fetch(file, force=False, options=None):
        (paths,) = Downloads(cache, options or {}, force).each(shards_of([file]), ahead=False)
        return paths["0"]

    return fetch


def shards_of(*groups):
    return [
        rs.Shard(name=str(number), files={str(key): file for key, file in enumerate(files)})
        for number, files in enumerate(groups)
    ]


def numbered(remote, served, count):
    for number in range(count):
        (served / f"n{number:02}.bin").write_bytes(DATA[number:])
    return list(remote.files("n*").values())


def ranges(hub, name=NAME):
    """Of the requests that reached the file itself, and not a redirect to it."""
    return [r.headers.get("range") for r in hub.requests(name) if "/resolve/" not in r.target]


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
