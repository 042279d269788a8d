"""Builds storages from the plugin's one fixture, and closes them after each test."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

import replaystore as rs
from replaystore.testing._cases import MIXED

NewStorage = Callable[..., rs.BaseStorage]
NewBuffer = Callable[..., rs.ReplayBuffer]


class StorageFixtures:
    @pytest.fixture
    def new_storage(self, make_storage: NewStorage, tmp_path: Path) -> Iterator[NewStorage]:
        with ExitStack() as stack:

            def build(capacity: int = 8, schema: Any = None) -> rs.BaseStorage:
                folder = Path(tempfile.mkdtemp(dir=tmp_path))
                storage = make_storage(folder, capacity=capacity, schema=schema or {})
                stack.callback(storage.close)
                return storage

            yield build

    @pytest.fixture
    def new_buffer(self, new_storage: NewStorage) -> NewBuffer:
        def build(capacity: int = 8, schema: Any = MIXED.schema, **options: Any) -> rs.ReplayBuffer:
            return rs.ReplayBuffer(new_storage(capacity, schema), seed=0, **options)

        return build
