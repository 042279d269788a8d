"""Where checkpoints go, and buffers that save in the plugin's format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

import replaystore as rs
from replaystore.testing._cases import MIXED, mixed

NewBuffer = Callable[..., rs.ReplayBuffer]


class CheckpointerFixtures:
    @pytest.fixture
    def checkpoint_name(self) -> str:
        return "checkpoint"

    @pytest.fixture
    def place(self, tmp_path: Path, checkpoint_name: str) -> Path:
        """Its parent holds nothing else, so whatever a save leaves beside it is found too."""
        (tmp_path / "saves").mkdir()
        return tmp_path / "saves" / checkpoint_name

    @pytest.fixture
    def new_buffer(self, checkpointer: Any) -> NewBuffer:
        def build(ids: Any = (), capacity: int = 8, **options: Any) -> rs.ReplayBuffer:
            storage = {"type": "tensor", "capacity": capacity, "schema": MIXED.schema}
            defaults = {"storage": storage, "checkpointer": checkpointer, "seed": 0}
            buffer = rs.ReplayBuffer(**defaults | options)
            if ids:
                buffer.extend(mixed(ids))
            return buffer

        return build
