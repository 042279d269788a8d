"""What a checkpoint keeps of a buffer beyond its rows, and how the buffer takes it up again."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from replaystore._checkpoint.manifest import BufferRecord
from replaystore._checkpoint.parts import Resume
from replaystore._errors import ConfigError
from replaystore._plugins.components import describe

if TYPE_CHECKING:
    from replaystore._buffer.buffer import ReplayBuffer


def record(buffer: ReplayBuffer) -> BufferRecord:
    return BufferRecord(
        sampler=describe("sampler", buffer.sampler),
        writer=describe("writer", buffer.writer),
        settings=buffer.settings.model_dump(mode="json"),
        transforms=[_name(transform) for transform in buffer.transforms],
        collate_fn=_name(buffer.collate_fn) if buffer.collate_fn else None,
    )


def capture(buffer: ReplayBuffer) -> dict[str, Any]:
    states: list[Any] = [
        t.state_dict() if hasattr(t, "state_dict") else {} for t in buffer.transforms
    ]
    return {"rng": buffer.rng.bit_generator.state, "transforms": states}


def check(buffer: ReplayBuffer, record: BufferRecord, continue_episodes: bool) -> None:
    """Refuse, before any row is touched, a load that could not be completed."""
    saved_envs = record.settings.get("num_envs")
    if continue_episodes and (saved_envs or 1) != (buffer.num_envs or 1):
        raise ConfigError(
            f"continue_episodes needs the environments that were saved (num_envs={saved_envs}), "
            f"but this buffer has num_envs={buffer.num_envs}."
        )


def resume(buffer: ReplayBuffer, saved: Resume) -> None:
    record, state = saved.record, saved.state
    buffer.rng.bit_generator.state = state["rng"]
    present: dict[Any, Any] = {(i, _name(t)): t for i, t in enumerate(buffer.transforms)}
    for key, values in zip(enumerate(record.transforms), state["transforms"], strict=True):
        if values and key in present:
            present[key].load_state_dict(values)
        elif values:
            problem = f"The saved state of transform {key[1]} is unused: the buffer lacks it."
            warnings.warn(problem, stacklevel=2)


def _name(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))
