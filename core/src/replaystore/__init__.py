"""Exact, durable storage for reinforcement-learning experience.

Names are imported on first use, so that entry points and the command line never load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replaystore._buffer.buffer import ReplayBuffer
    from replaystore._checkpoint.convert import convert
    from replaystore._checkpoint.opening import Summary, inspect, verify
    from replaystore._checkpoint.saved_episodes import load_episodes
    from replaystore._config import from_config
    from replaystore._data.dtypes import Columns
    from replaystore._data.schema import Field, Schema
    from replaystore._datasets import list_datasets, load_dataset
    from replaystore._errors import (
        CheckpointNotFoundError,
        ConfigError,
        CorruptionError,
        DatasetNotFoundError,
        EmptyError,
        PluginError,
        ReadOnlyError,
        ReplayStoreError,
        SchemaError,
        SlotError,
        StorageError,
    )
    from replaystore._loading import load
    from replaystore._plugins.components import Component
    from replaystore._plugins.entries import Entry, hookimpl
    from replaystore._plugins.options import Count, LocalPath, Options
    from replaystore._plugins.registry import register
    from replaystore._protocols import (
        Checkpointer,
        Dataset,
        DatasetFile,
        Draw,
        Engine,
        Hook,
        Packer,
        Sampler,
        Shard,
        Storage,
        SupportsEngine,
        SupportsPacking,
        SupportsPriorities,
        SupportsReference,
        SupportsShards,
        SupportsState,
        SupportsWindows,
        Writer,
    )
    from replaystore._storage.base import BaseStorage, make_storage
    from replaystore._storage.options import StorageOptions

__all__ = [
    "BaseStorage",
    "CheckpointNotFoundError",
    "Checkpointer",
    "Columns",
    "Component",
    "ConfigError",
    "CorruptionError",
    "Count",
    "Dataset",
    "DatasetFile",
    "DatasetNotFoundError",
    "Draw",
    "EmptyError",
    "Engine",
    "Entry",
    "Field",
    "Hook",
    "LocalPath",
    "Options",
    "Packer",
    "PluginError",
    "ReadOnlyError",
    "ReplayBuffer",
    "ReplayStoreError",
    "Sampler",
    "Schema",
    "SchemaError",
    "Shard",
    "SlotError",
    "Storage",
    "StorageError",
    "StorageOptions",
    "Summary",
    "SupportsEngine",
    "SupportsPacking",
    "SupportsPriorities",
    "SupportsReference",
    "SupportsShards",
    "SupportsState",
    "SupportsWindows",
    "Writer",
    "convert",
    "from_config",
    "hookimpl",
    "inspect",
    "list_datasets",
    "load",
    "load_dataset",
    "load_episodes",
    "make_storage",
    "register",
    "verify",
]

_HOMES = {
    "_buffer.buffer": ["ReplayBuffer"],
    "_checkpoint.convert": ["convert"],
    "_checkpoint.saved_episodes": ["load_episodes"],
    "_checkpoint.opening": ["Summary", "inspect", "verify"],
    "_config": ["from_config"],
    "_data.dtypes": ["Columns"],
    "_data.schema": ["Field", "Schema"],
    "_datasets": ["list_datasets", "load_dataset"],
    "_errors": [
        "CheckpointNotFoundError",
        "ConfigError",
        "CorruptionError",
        "DatasetNotFoundError",
        "EmptyError",
        "PluginError",
        "ReadOnlyError",
        "ReplayStoreError",
        "SchemaError",
        "SlotError",
        "StorageError",
    ],
    "_loading": ["load"],
    "_plugins.components": ["Component"],
    "_plugins.entries": ["Entry", "hookimpl"],
    "_plugins.options": ["Count", "LocalPath", "Options"],
    "_plugins.registry": ["register"],
    "_protocols": [
        "Checkpointer",
        "Dataset",
        "DatasetFile",
        "Draw",
        "Packer",
        "SupportsEngine",
        "SupportsPacking",
        "Engine",
        "SupportsPriorities",
        "Hook",
        "Sampler",
        "Shard",
        "Storage",
        "SupportsReference",
        "SupportsShards",
        "SupportsState",
        "SupportsWindows",
        "Writer",
    ],
    "_storage.base": ["BaseStorage", "make_storage"],
    "_storage.options": ["StorageOptions"],
}


def __dir__() -> list[str]:
    return list(__all__)


if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
