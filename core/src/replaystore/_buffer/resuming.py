"""What a checkpoint keeps of a buffer beyond its rows, and how the buffer takes it up again."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from replaystore._checkpoint.manifest import BufferRecord
from replaystore._checkpoint.parts import Resume
from replaystore._errors import ConfigError
from replaystore._plugins.components import describe
from replaystore._protocols import SupportsState
from replaystore._storage.stream import Stream

if TYPE_CHECKING:
    from replaystore._buffer.buffer import ReplayBuffer


def capture(buffer: ReplayBuffer, stream: Stream) -> tuple[BufferRecord, dict[str, Any]]:
    current = stream.generation == buffer.storage.ledger.generation
    state: dict[str, Any] = {
        "rng": buffer.rng.bit_generator.state,
        "open_episodes": stream.tails if current else [(0, 0)] * len(stream.tails),
        "transforms": [
            t.state_dict() if hasattr(t, "state_dict") else {} for t in buffer.transforms
        ],
    }
    for kind, component in (("sampler", buffer.sampler), ("writer", buffer.writer)):
        if isinstance(component, SupportsState):
            state[kind] = component.get_state(buffer.storage)
    record = BufferRecord(
        sampler=describe("sampler", buffer.sampler),
        writer=describe("writer", buffer.writer),
        settings=buffer.settings.model_dump(mode="json"),
        transforms=[_name(transform) for transform in buffer.transforms],
        collate_fn=_name(buffer.collate_fn) if buffer.collate_fn else None,
    )
    return record, state


def check(buffer: ReplayBuffer, record: BufferRecord, continue_episodes: bool) -> None:
    """Refuse, before any row is touched, a load that could not be completed."""
    saved_envs = record.settings.get("num_envs")
    if continue_episodes and (saved_envs or 1) != (buffer.num_envs or 1):
        raise ConfigError(
            f"continue_episodes needs the environments that were saved (num_envs={saved_envs}), "
            f"but this buffer has num_envs={buffer.num_envs}."
        )


def resume(buffer: ReplayBuffer, stream: Stream, saved: Resume) -> None:
    record, state, storage = saved.record, saved.state, buffer.storage
    buffer.rng.bit_generator.state = state["rng"]
    stream.sync(storage, storage.schema)
    if saved.continue_episodes:
        stream.tails = [(int(episode), int(step)) for episode, step in state["open_episodes"]]
    for kind, component, spec in (
        ("sampler", buffer.sampler, record.sampler),
        ("writer", buffer.writer, record.writer),
    ):
        # A component of another type has no use for the state, and starts afresh.
        same = describe(kind, component).type == spec.type
        if same and kind in state and isinstance(component, SupportsState):
            component.set_state(storage, state[kind], saved.relocate)
    present: dict[Any, Any] = {(i, _name(t)): t for i, t in enumerate(buffer.transforms)}
    for key, values in zip(enumerate(record.transforms), state["transforms"], strict=True):
        if values and key in present:
            present[key].load_state_dict(values)
        elif values:
            problem = f"The saved state of transform {key[1]} is unused: the buffer lacks it."
            warnings.warn(problem, stacklevel=2)


def _name(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))
