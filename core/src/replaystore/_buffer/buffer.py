"""The replay buffer: a storage, a writer and a sampler, used together."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from replaystore._buffer import batches, resuming
from replaystore._buffer.episodes import Episodes, done_column
from replaystore._buffer.prefetch import Prefetcher
from replaystore._buffer.settings import Settings
from replaystore._buffer.writers import READ_ONLY
from replaystore._checkpoint.manifest import BufferRecord
from replaystore._checkpoint.parts import Part, Resume
from replaystore._checkpoint.saveable import Saveable
from replaystore._data.names import Key
from replaystore._errors import ConfigError, EmptyError, ReadOnlyError
from replaystore._forking import watch_forks
from replaystore._plugins.components import build
from replaystore._plugins.options import validate
from replaystore._protocols import Checkpointer, Sampler, Storage, Writer
from replaystore._storage.base import select_columns
from replaystore._storage.stream import DONE_KEY, Stream, assign_rows

Transform = Callable[[Any], Any]


class ReplayBuffer(Saveable):
    """Adds, samples and checkpoints experience. Any number of threads may share one.

    `storage`, `sampler`, `writer`, `checkpointer` and each of `hooks` is an instance, a name, or
    a mapping with `type` and that component's options.

    >>> buffer = ReplayBuffer({"type": "tensor", "capacity": 100}, batch_size=4, seed=0)
    >>> slots = buffer.extend({"reward": torch.ones(10, 1)})
    >>> buffer.sample()["reward"].shape
    torch.Size([4, 1])
    """

    def __init__(
        self,
        storage: Any,
        *,
        sampler: Any = "uniform",
        writer: Any = "round_robin",
        checkpointer: Any = "native",
        hooks: Any = (),
        batch_size: int | None = None,
        seed: int | None = None,
        num_envs: int | None = None,
        done_key: Key = DONE_KEY,
        transform: Transform | Sequence[Transform] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        device: str | torch.device | None = None,
        pin_memory: bool = False,
        prefetch: int | None = None,
    ) -> None:
        super().__init__()
        given = locals()
        self.settings = validate(
            Settings, {name: given[name] for name in Settings.model_fields}, "ReplayBuffer"
        )
        self.sampler: Sampler = build("sampler", sampler, Sampler)
        self.writer: Writer = build("writer", writer, Writer)
        self.checkpointer = build("checkpointer", checkpointer, Checkpointer)
        for hook in hooks if isinstance(hooks, list | tuple) else [hooks]:
            self.register_save_hook(hook)
        steps = transform if isinstance(transform, list | tuple) else [transform]
        self.transforms = [_callable(step, "transform") for step in steps if step is not None]
        self.collate_fn = collate_fn and _callable(collate_fn, "collate_fn")
        # Last, so that a mistake in any other argument leaves no files behind.
        self.storage: Storage = build("storage", storage, Storage)
        self.rng = np.random.default_rng(self.settings.seed)
        self._device = torch.device(self.settings.device) if self.settings.device else None
        self._pin = self.settings.pin_memory and torch.cuda.is_available()
        self._env_dims = 0 if self.settings.num_envs is None else 1
        self._numpy = (-1, False)
        self._start_in_this_process()
        watch_forks(self)

    def _start_in_this_process(self) -> None:
        self._streams = threading.local()
        self._latest_stream = self._new_stream()
        depth = self.settings.prefetch
        self._prefetcher: Prefetcher[Any] | None = Prefetcher(depth) if depth else None

    def after_fork(self) -> None:
        self._start_in_this_process()
        self._forget_save()
        self.rng = np.random.default_rng()

    @property
    def batch_size(self) -> int | None:
        return self.settings.batch_size

    @property
    def num_envs(self) -> int | None:
        return self.settings.num_envs

    @property
    def write_count(self) -> int:
        """How many rows were ever added, overwritten ones included."""
        return self.storage.ledger.added

    def __len__(self) -> int:
        return len(self.storage)

    # Writing.

    def add(self, step: Any, *, env_ids: Sequence[int] | None = None) -> Any:
        """Add one row and return its slot; with `num_envs`, one row for each environment.

        `env_ids` names the environments that the rows come from, when not all of them stepped.
        """
        stream = self._stream()
        plan: Any = stream.append
        if env_ids is not None:
            plan = partial(plan, env_ids=self._checked(env_ids))
        slots = self.storage.put(step, self._env_dims, plan).placed
        stream.advance()
        self._latest_stream = stream
        return torch.from_numpy(slots) if self._env_dims else slots.item()

    def extend(self, steps: Any) -> torch.Tensor:
        """Add a batch or a list of rows, shaped [time] or [num_envs, time]. Return their slots."""
        if type(steps) in (list, range) and not steps:
            return torch.empty(0, dtype=torch.int64)
        stream = self._stream()
        slots = self.storage.put(steps, self._env_dims + 1, stream.append).placed
        stream.advance()
        self._latest_stream = stream
        if self._env_dims:
            slots = slots.reshape(-1, len(stream.tails)).T.copy()
        return torch.from_numpy(slots)

    def end_episodes(self, env_ids: Sequence[int] | None = None) -> None:
        """Say that this thread's next rows begin new episodes, though the last were not done."""
        tails = self._stream().tails
        for env in range(len(tails)) if env_ids is None else self._checked(env_ids):
            tails[env] = (0, 0)

    def __setitem__(self, index: Any, data: Any) -> None:
        self._check_writable()
        assign_rows(self.storage, self._stream(), index, data)

    def clear(self) -> None:
        """Remove every row."""
        self._check_writable()
        with self.storage.replacing(None):
            pass

    def _stream(self) -> Stream:
        """Each thread is a writer of its own, so that episodes of two actors never mingle."""
        try:
            stream: Stream = self._streams.stream
        except AttributeError:
            stream = self._streams.stream = self._new_stream()
        return stream

    def _new_stream(self) -> Stream:
        return Stream(self.writer, self.settings.done_key, self.settings.num_envs)

    def _checked(self, env_ids: Sequence[int]) -> list[int]:
        ids = np.asarray(env_ids)
        known = range(self.settings.num_envs or 0)
        envs: list[int] = ids.tolist() if ids.ndim == 1 else [-1]
        if (
            not known
            or len(set(envs)) < len(envs)
            or any(type(e) is not int or e not in known for e in envs)
        ):
            raise ConfigError(
                f"env_ids must be distinct integers below num_envs={self.num_envs}, not {env_ids}."
            )
        return envs

    def _check_writable(self) -> None:
        if getattr(self.writer, "read_only", False):
            raise ReadOnlyError(READ_ONLY)

    # Reading.

    def __getitem__(self, index: Any) -> Any:
        """The stored rows at an index, with no transform applied."""
        return self.storage.get(index)

    def episodes(self) -> Sequence[Any]:
        """The stored episodes, oldest first, each a batch of consecutive steps."""
        if (schema := self.storage.schema) is not None:
            done_column(schema, self.settings.done_key)
        return Episodes(self.storage)

    def sample(
        self,
        batch_size: int | None = None,
        *,
        keys: Sequence[Key] | None = None,
        return_info: bool = False,
    ) -> Any:
        """Draw a batch that owns its memory. With `keys`, only those columns are read.

        A TensorDict or dict batch also holds `index`, the slots. With `return_info` the result
        is `(batch, info)`, and such keys are in `info` alone.
        """
        if self._prefetcher and batch_size in (None, self.batch_size) and not (keys or return_info):
            return self._next()[0]
        batch, info, _ = self._draw(batch_size, keys, return_info)
        return (batch, info) if return_info else batch

    def __iter__(self) -> Iterator[Any]:
        """Yield batches for ever, or to the end of the epoch if the sampler has epochs."""
        ends_epoch = False
        while not ends_epoch:
            batch, _, ends_epoch = self._next()
            yield batch

    def append_transform(self, transform: Transform) -> Self:
        """Apply a function to every sampled batch, after the transforms given earlier."""
        self.transforms.append(_callable(transform, "transform"))
        if self._prefetcher is not None:
            self._prefetcher.discard()
        return self

    def _next(self) -> Any:
        if self._prefetcher is None:
            return self._draw()
        return self._prefetcher.next(self._draw, self.storage.ledger.generation)

    def _draw(
        self, size: int | None = None, keys: Sequence[Key] | None = None, apart: bool = False
    ) -> tuple[Any, dict[str, Any], bool]:
        size = self.settings.batch_size if size is None else size
        if type(size) is not int or size <= 0:
            size = self._checked_size(size)
        storage = self.storage
        with storage.lock:
            if not len(storage):
                raise EmptyError("Cannot sample from an empty buffer. Add rows first.")
            names = None if keys is None else select_columns(self._schema(), keys)
            slots, extras, ends_epoch = self.sampler.sample(storage, size, self.rng)
            columns = storage.gather(slots.reshape(-1), names)
            if self.collate_fn is None:
                batch = storage.rebuild(columns, slots.shape)
            else:
                batch = batches.split_rows(storage, columns, slots.shape)
            if self._numpy[0] != storage.ledger.generation:
                self._numpy = storage.ledger.generation, batches.holds_numpy(self._schema())
        info: dict[str, Any] = {"index": slots, **extras}
        if not self._numpy[1]:
            for key, value in info.items():
                info[key] = torch.from_numpy(value)
        if (home := getattr(storage, "device", None)) is not None:
            info = batches.deliver(info, home, pin=False)
        if self.collate_fn is not None:
            batch = self.collate_fn(batch)
        if not apart:
            batches.attach(batch, info)
        for transform in self.transforms:
            result = transform(batch)
            batch = batch if result is None else result
        if self._device is not None or self._pin:
            batch, info = batches.deliver((batch, info if apart else {}), self._device, self._pin)
        return batch, info, ends_epoch

    def _schema(self) -> Any:
        return self.storage.schema

    def _checked_size(self, size: Any) -> int:
        if size is None:
            raise ConfigError("Give a batch size, as sample(n) or as ReplayBuffer(batch_size=n).")
        return validate(Settings, {"batch_size": size}, "sample").batch_size or 0

    # Checkpoints and the end of life.

    def as_part(self, table: str) -> Part:
        hooks = self.storage.hooks + self.hooks
        return Part(table, self.storage, hooks, [], self._capture, self._before_load, self._resume)

    def _capture(self) -> tuple[BufferRecord, dict[str, Any]]:
        own = getattr(self._streams, "stream", None)
        return resuming.capture(self, own if own and own.generation >= 0 else self._latest_stream)

    def _before_load(self, record: BufferRecord | None, continue_episodes: bool) -> None:
        if record is not None:
            resuming.check(self, record, continue_episodes)
        if self._prefetcher is not None:
            self._prefetcher.discard()

    def _resume(self, saved: Resume) -> None:
        self._latest_stream = self._stream()
        resuming.resume(self, self._latest_stream, saved)

    def close(self) -> None:
        """Stop prefetching, wait for a background save and close the storage."""
        if self._prefetcher is not None:
            self._prefetcher.close()
        try:
            self.wait_for_save()
        finally:
            self.storage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"ReplayBuffer({self.storage!r}, sampler={self.sampler!r}, writer={self.writer!r})"


def _callable(value: Any, argument: str) -> Any:
    if not callable(value):
        raise ConfigError(f"{argument}= takes a function or another callable, not {value!r:.80}.")
    return value
