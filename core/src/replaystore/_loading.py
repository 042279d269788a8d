"""Rebuilds a buffer from a checkpoint's manifest."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import numpy as np

from replaystore._buffer.buffer import ReplayBuffer
from replaystore._buffer.settings import Settings
from replaystore._checkpoint.location import Location, Url
from replaystore._checkpoint.manifest import MAIN, Manifest, Table
from replaystore._checkpoint.opening import open_saved
from replaystore._checkpoint.restore import restore
from replaystore._checkpoint.saveable import parts_of
from replaystore._errors import ConfigError, suggest
from replaystore._plugins.components import build, recorded_choice
from replaystore._plugins.registry import registry
from replaystore._protocols import Checkpointer


def load(
    url: Url,
    *,
    version: int | None = None,
    continue_episodes: bool = False,
    keep_newest: bool = False,
    allow_pickle: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    **overrides: Any,
) -> ReplayBuffer:
    """Rebuild the buffer that a checkpoint was saved from.

    Further arguments replace `ReplayBuffer`'s recorded ones. A disk storage goes to a temporary
    folder unless `storage={"path": ...}` says otherwise. Transforms, a `collate_fn` and
    unregistered components are code, so they must be passed again; None goes without.
    """
    known = signature(ReplayBuffer).parameters
    for key in overrides.keys() - known.keys():
        raise ConfigError(f"load() has no argument {key!r}. {suggest(key, known)}")
    reader = None
    if "checkpointer" in overrides:
        reader = build("checkpointer", overrides["checkpointer"], Checkpointer)
    with open_saved(Location.of(url, storage_options), version, reader) as saved:
        table = saved.manifest.tables[MAIN]
        storage = _storage(table, overrides.get("storage"))
        buffer = ReplayBuffer(**_arguments(saved.manifest, table, overrides) | {"storage": storage})
        try:
            restore(
                parts_of(buffer),
                saved,
                continue_episodes=continue_episodes,
                keep_newest=keep_newest,
                allow_pickle=allow_pickle,
            )
        except BaseException:
            if buffer.storage is not storage:
                buffer.close()
            raise
        if overrides.get("seed") is not None:
            buffer.rng = np.random.default_rng(buffer.settings.seed)
    return buffer


def _storage(table: Table, choice: Any) -> Any:
    """A name or a partial mapping takes what it leaves out from the recorded storage."""
    if choice is not None and not isinstance(choice, str | Mapping):
        return choice
    given = {"type": choice} if isinstance(choice, str) else dict(choice or {})
    if given.get("type", table.storage.type) == table.storage.type:
        base = recorded_choice("storage", table.storage, "storage")
    else:
        base = {}
    if capacity := table.capacity or (not base and table.length):
        base["capacity"] = capacity
    return base | given


def _arguments(manifest: Manifest, table: Table, overrides: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if manifest.checkpointer.type in registry().names("checkpointer"):
        arguments["checkpointer"] = recorded_choice(
            "checkpointer", manifest.checkpointer, "checkpointer"
        )
    if "hooks" not in overrides:
        arguments["hooks"] = [recorded_choice("hook", spec, "hooks") for spec in table.user_hooks]
    if record := table.buffer:
        arguments |= {k: v for k, v in record.settings.items() if k in Settings.model_fields}
        for kind, spec in (("sampler", record.sampler), ("writer", record.writer)):
            if kind not in overrides:
                arguments[kind] = recorded_choice(kind, spec, kind)
        callables = {"transform": ", ".join(record.transforms), "collate_fn": record.collate_fn}
        for argument, names in callables.items():
            if names and argument not in overrides:
                raise ConfigError(
                    f"The buffer was saved with {argument} {names}. A checkpoint holds no code: "
                    f"pass it again as {argument}=, or pass {argument}=None to go without."
                )
    return arguments | overrides
