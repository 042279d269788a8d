"""The checkpoint methods that storages and buffers share."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, overload

from replaystore._checkpoint import background, in_memory
from replaystore._checkpoint.hooks import HookSet
from replaystore._checkpoint.location import Location, Url
from replaystore._checkpoint.manifest import MAIN, BufferRecord, Saved, Snapshot, state_of
from replaystore._checkpoint.opening import open_saved, write_checkpoint
from replaystore._checkpoint.restore import restoring
from replaystore._checkpoint.snapshot import LiveSnapshot
from replaystore._checkpoint.state import join_state
from replaystore._data.dtypes import Array
from replaystore._errors import CorruptionError, ReplayStoreError, StorageError
from replaystore._plugins.components import Spec, build, describe, places
from replaystore._protocols import Checkpointer, Storage


@dataclass(frozen=True)
class Resume:
    """What a buffer needs to carry on once the rows are loaded."""

    record: BufferRecord
    state: dict[str, Any]
    relocate: Callable[[Array], Array]
    continue_episodes: bool


class Saveable(ABC):
    def __init__(self) -> None:
        self.hooks = HookSet()
        self.checkpointer: Checkpointer | None = None
        self._background: background.BackgroundSave | None = None
        self._starting_save = threading.Lock()

    @overload
    def save(
        self, url: Url, checkpointer: Any = ..., *, wait: Literal[True] = ..., **options: Any
    ) -> None: ...
    @overload
    def save(
        self, url: Url, checkpointer: Any = ..., *, wait: Literal[False], **options: Any
    ) -> Future[None]: ...
    def save(
        self,
        url: Url,
        checkpointer: Any = None,
        *,
        wait: bool = True,
        storage_options: Mapping[str, Any] | None = None,
        allow_pickle: bool = False,
        **options: Any,
    ) -> Future[None] | None:
        """Save this moment to a path or fsspec URL. If it fails, the earlier save still loads.

        Other threads may go on adding and sampling. With `wait=False` so may the caller, who gets
        a Future. Further options, such as `keep`, go to the checkpointer.
        """
        location = Location.of(url, storage_options)
        writer = self._choose(checkpointer, options)
        for folder in places(self._saved_storage()):
            if location.local and location.local.resolve().is_relative_to(folder.resolve()):
                raise StorageError(
                    f"Cannot save to {location}: the storage keeps its live rows in {folder}. "
                    "Save beside that folder instead."
                )
        with self._starting_save, ExitStack() as stack:
            self.wait_for_save()
            spec, extra = describe("checkpointer", writer), HookSet(list(writer.hooks))
            snapshot = stack.enter_context(self._snapshot(spec, extra, allow_pickle))
            held = stack.pop_all()

            def work() -> None:
                with held:
                    write_checkpoint(writer, location, snapshot)

            if not wait:
                self._background = background.BackgroundSave(work)
                return self._background
        work()
        return None

    def _choose(self, choice: Any, options: dict[str, Any]) -> Checkpointer:
        if choice is None and self.checkpointer is not None:
            own = describe("checkpointer", self.checkpointer)
            choice = {**own.options, "type": own.type} if options else self.checkpointer
        chosen: Checkpointer = build("checkpointer", choice or "native", Checkpointer, **options)
        return chosen

    def load(
        self,
        url: Url,
        *,
        version: int | None = None,
        continue_episodes: bool = False,
        keep_newest: bool = False,
        allow_pickle: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Replace the rows and state with a checkpoint's, whatever its format.

        A damaged checkpoint raises `CorruptionError` and changes no row. `continue_episodes` says
        that the next rows carry on the episodes that were unfinished at the save. `keep_newest`
        drops the oldest rows if not all fit.
        """
        self.wait_for_save()
        with open_saved(Location.of(url, storage_options), version, self.checkpointer) as saved:
            self.restore(saved, continue_episodes, keep_newest, allow_pickle)

    def restore(
        self, saved: Saved, continue_episodes: bool, keep_newest: bool, allow_pickle: bool
    ) -> None:
        """Load a save that is already open."""
        table = saved.manifest.tables[MAIN]
        self._before_load(table.buffer, continue_episodes)
        segments = saved.segments(state_of(MAIN)).values()
        arrays = {name: array for chunks in segments for c in chunks for name, array in c.items()}
        with _valid_state(saved):
            state = join_state(table.state, arrays)
        storage, hooks = self._saved_storage(), self._all_hooks()
        with restoring(storage, saved, MAIN, hooks, keep_newest, allow_pickle) as placement:
            if table.buffer is not None:
                with _valid_state(saved):
                    self._resume(Resume(table.buffer, state, placement.relocate, continue_episodes))

    def dumps(self, path: Url, **options: Any) -> None:
        """TorchRL's name for `save`."""
        self.save(path, **options)

    def loads(self, path: Url, **options: Any) -> None:
        """TorchRL's name for `load`."""
        self.load(path, **options)

    def state_dict(self, *, allow_pickle: bool = False) -> dict[str, Any]:
        """A checkpoint in memory, made of strings and tensors, to embed in a `torch.save`."""
        with self._snapshot(Spec(type="state_dict"), HookSet(), allow_pickle) as snapshot:
            return in_memory.to_state_dict(snapshot)

    def load_state_dict(
        self,
        state: Mapping[str, Any],
        *,
        continue_episodes: bool = False,
        keep_newest: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        self.restore(in_memory.from_state_dict(state), continue_episodes, keep_newest, allow_pickle)

    def register_save_hook(self, hook: Any) -> None:
        """Add a `Hook`, which loading undoes, or a one-way function of a batch of rows.

        Functions run before any `Hook`, and must keep the number and order of the rows.
        """
        self.hooks.register(hook, saving=True)

    def register_load_hook(self, hook: Any) -> None:
        """Supply a `Hook` that a checkpoint names, or add a function of each loaded batch."""
        self.hooks.register(hook, saving=False)

    def wait_for_save(self) -> None:
        """Wait for a background save. Raise its failure, unless its Future already reported it."""
        if (save := self._background) is not None:
            save.finish()

    @contextmanager
    def _snapshot(self, spec: Spec, extra: HookSet, allow_pickle: bool) -> Iterator[Snapshot]:
        storage, hooks = self._saved_storage(), self._all_hooks() + extra
        with storage.freeze() as frozen:
            with storage.lock:
                snapshot = LiveSnapshot(storage, frozen, self._capture(), spec, hooks, allow_pickle)
            yield snapshot

    def _all_hooks(self) -> HookSet:
        shared = self._saved_storage().hooks
        return shared if shared is self.hooks else shared + self.hooks

    def _forget_save(self) -> None:
        self._background, self._starting_save = None, threading.Lock()
        background.forget_all()

    @abstractmethod
    def _saved_storage(self) -> Storage: ...

    def _capture(self) -> tuple[BufferRecord, dict[str, Any]] | None:
        return None

    def _before_load(self, record: BufferRecord | None, continue_episodes: bool) -> None:
        return None

    def _resume(self, saved: Resume) -> None:
        return None


@contextmanager
def _valid_state(saved: Saved) -> Iterator[None]:
    try:
        yield
    except ReplayStoreError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise CorruptionError(f"The state in {saved.path} is not valid: {error!r}") from error
