"""What a buffer does with one storage: its writes, its draws and the state that they need."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from replaystore._buffer import batches
from replaystore._buffer.episodes import Episodes
from replaystore._buffer.priority_updates import ranking_sampler
from replaystore._buffer.settings import Settings
from replaystore._buffer.writer_streams import WriterStreams
from replaystore._checkpoint.parts import Resume
from replaystore._data.dtypes import Array, Columns
from replaystore._data.names import Key
from replaystore._data.schema import Schema
from replaystore._errors import (
    ConfigError,
    EmptyError,
    ReadOnlyError,
    SchemaError,
    SlotError,
    StorageError,
)
from replaystore._forking import watch_forks
from replaystore._plugins.components import describe
from replaystore._protocols import Sampler, Storage, SupportsState, SupportsWindows, Writer
from replaystore._sampling.ends import check_ends, done_column
from replaystore._sampling.n_step import NStep
from replaystore._sampling.per_storage import PerStorage
from replaystore._storage.base import select_columns
from replaystore._storage.stream import Stream, assign_rows
from replaystore._storage.writers import READ_ONLY


class _Reading:
    """What drawing needs to know of one generation of rows."""

    def __init__(self, settings: Settings, follows_episodes: bool, storage: Storage) -> None:
        schema = storage.schema
        if schema is None:
            raise EmptyError("Cannot sample from an empty buffer. Add rows first.")
        self.schema: Schema = schema
        self.numpy = batches.holds_numpy(schema)
        self.done = (
            done_column(schema, settings.done_key) if follows_episodes or settings.n_step else ""
        )
        if self.done and (extra := getattr(schema.tree, "batch_shape", ())):
            raise SchemaError(
                f"Each row is itself a batch of {list(extra)}, so rows are not steps of an "
                "episode. To add the shape [num_envs, time], give the buffer num_envs."
            )
        self.n_step = None
        if settings.n_step:
            self.n_step = NStep(storage, schema, self.done, settings.n_step, settings.gamma)


class LocalEngine:
    """The `Engine` of every storage that does not supply its own."""

    members: Mapping[str, Any] = {}

    def __init__(
        self, storage: Storage, sampler: Sampler, writer: Writer, settings: Settings
    ) -> None:
        self._storage, self._sampler, self._writer = storage, sampler, writer
        self._settings = settings
        self._assigning = Stream(None, settings.done_key, None)
        self._env_dims = 0 if settings.num_envs is None else 1
        self._device = getattr(storage, "device", None)
        self._readings: PerStorage[_Reading] = PerStorage()
        self._new_reading = partial(_Reading, settings, getattr(sampler, "follows_episodes", False))
        self._ranked = ranking_sampler(sampler)
        self._windows = storage if isinstance(storage, SupportsWindows) else None
        self.after_fork()
        watch_forks(self, LocalEngine.after_fork)

    def after_fork(self) -> None:
        self._streams = WriterStreams(self._storage, self._writer, self._settings)

    @property
    def generation(self) -> int:
        # Batches from a stream's earlier windows stay good.
        return self._storage.ledger.generation if self._windows is None else 0

    @property
    def write_count(self) -> int:
        return self._storage.ledger.added

    def add(self, step: Any, env_ids: Any, writer_id: Any) -> Any:
        stream = self._streams.get(writer_id)
        plan = (
            stream.append
            if env_ids is None
            else partial(stream.append, env_ids=self._envs(env_ids))
        )
        slots = self._storage.put(step, self._env_dims, plan).placed
        stream.advance()
        return torch.from_numpy(slots) if self._env_dims else slots.item()

    def extend(self, steps: Any, writer_id: Any) -> torch.Tensor:
        if type(steps) in (list, range):
            if not steps:
                return torch.empty(0, dtype=torch.int64)
            if self._env_dims and not isinstance(steps[0], list):
                raise SchemaError(
                    "With num_envs, a list could hold environments or steps. Stack it to the "
                    "shape [num_envs, time], or add() each step."
                )
        stream = self._streams.get(writer_id)
        slots = self._storage.put(steps, self._env_dims + 1, stream.append).placed
        stream.advance()
        if self._env_dims:
            slots = slots.reshape(-1, len(stream.tails)).T.copy()
        return torch.from_numpy(slots)

    def end_episodes(self, env_ids: Any, writer_id: Any) -> None:
        tails = self._streams.get(writer_id).tails
        for env in range(len(tails)) if env_ids is None else self._envs(env_ids):
            tails[env] = (0, 0)

    def assign(self, index: Any, data: Any) -> None:
        self._check_writable()
        assign_rows(self._storage, self._assigning, index, data)

    def clear(self) -> None:
        self._check_writable()
        with self._storage.replacing(None):
            pass

    def _envs(self, env_ids: Sequence[int]) -> list[int]:
        ids, count = np.asarray(env_ids), self._settings.num_envs
        envs: list[int] = ids.tolist() if ids.ndim == 1 else [-1]
        valid = count and all(type(env) is int and 0 <= env < count for env in envs)
        if not valid or len(set(envs)) < len(envs):
            raise ConfigError(
                f"env_ids must be distinct integers below num_envs={count}, not {env_ids}."
            )
        return envs

    def _check_writable(self) -> None:
        if getattr(self._writer, "read_only", False):
            raise ReadOnlyError(READ_ONLY)

    def get(self, index: Any) -> Any:
        return self._storage.get(index)

    def episodes(self) -> Sequence[Any]:
        return Episodes(self._storage, self._settings.done_key)

    def draw(
        self,
        size: int,
        keys: Sequence[Key] | None,
        rng: np.random.Generator,
        as_rows: bool,
        as_columns: bool = False,
    ) -> tuple[Any, dict[str, Any], bool]:
        storage = self._storage
        with storage.lock:
            if storage.closed:
                raise StorageError("This buffer is closed.")
            if not len(storage):
                raise EmptyError("Cannot sample from an empty buffer. Add rows first.")
            reading = self._readings.get(storage, self._new_reading)
            names = None if keys is None else select_columns(reading.schema, keys)
            if self._windows is None:
                slots, extras, ends_epoch = self._sampler.sample(storage, size, rng)
            else:
                slots, extras, ends_epoch = self._windows.choose(self._sampler, size, rng)
                reading = self._readings.get(storage, self._new_reading)
            info: dict[str, Any] = {"index": slots, **extras}
            if self._ranked is not None:
                info["write_id"] = storage.ledger.write_id.take(slots)
            if reading.done:
                columns = self._gather_steps(reading, slots, names, info)
            else:
                columns = storage.gather(slots.reshape(-1), names)
            if as_columns:
                return columns, info, ends_epoch
            if as_rows:
                batch = batches.split_rows(storage, columns, slots.shape)
            else:
                batch = storage.rebuild(columns, slots.shape)
        if not reading.numpy:
            for key, value in info.items():
                info[key] = torch.from_numpy(value)
        if self._device is not None:
            info = batches.deliver(info, self._device, pin=False)
        return batch, info, ends_epoch

    def _gather_steps(
        self, reading: _Reading, slots: Array, names: Sequence[str] | None, info: dict[str, Any]
    ) -> Columns:
        """Read slices or n-step rows, in which slot -1 is past the end of an episode."""
        storage = self._storage
        if reading.n_step is not None:
            columns, facts = reading.n_step.gather(storage, slots, names)
            info |= facts
            return columns
        real = info["mask"].reshape(-1) if "mask" in info else None
        live = slots.reshape(-1) if real is None else slots.reshape(-1)[real]
        columns = storage.gather(live, names)
        check_ends(storage, reading.done, live, columns)
        return (
            columns
            if real is None or real.all()
            else batches.pad(columns, real, storage.schema or reading.schema)
        )

    def update_priority(self, slots: Array, priorities: Array, write_ids: Array | None) -> None:
        storage = self._storage
        if self._ranked is None:
            return
        with storage.lock:
            if storage.closed:
                raise StorageError("This buffer is closed.")
            length = len(storage)
            if slots.size and not 0 <= slots.min() <= slots.max() < length:
                # A batch's own slots may be gone since, and -1 is padding or a dropped row.
                if write_ids is None and not -1 <= slots.min() <= slots.max() < length:
                    raise SlotError(f"An index is out of range for {length} rows.")
                live = (slots >= 0) & (slots < length)
                slots, priorities = slots[live], priorities[live]
                write_ids = None if write_ids is None else write_ids[live]
            if write_ids is not None:
                current = storage.ledger.write_id.take(slots) == write_ids
                if not current.all():
                    slots, priorities = slots[current], priorities[current]
            self._ranked.update_priority(storage, slots, priorities)

    def priorities(self) -> Array | None:
        with self._storage.lock:
            return None if self._ranked is None else self._ranked.priorities(self._storage)

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"open_episodes": self._streams.open_episodes()}
        for kind, component in (("sampler", self._sampler), ("writer", self._writer)):
            if isinstance(component, SupportsState):
                state[kind] = component.get_state(self._storage)
        return state

    def set_state(self, saved: Resume) -> None:
        self._streams.resume(saved.state["open_episodes"] if saved.continue_episodes else [])
        for kind, component, spec in (
            ("sampler", self._sampler, saved.record.sampler),
            ("writer", self._writer, saved.record.writer),
        ):
            # A component of another type has no use for the state, and starts afresh.
            same = describe(kind, component).type == spec.type
            if same and kind in saved.state and isinstance(component, SupportsState):
                component.set_state(self._storage, saved.state[kind], saved.relocate)
