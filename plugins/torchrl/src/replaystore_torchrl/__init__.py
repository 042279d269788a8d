"""replaystore inside TorchRL, and a reader of TorchRL's checkpoints.

The adapters are imported on first use, since every process loads this module and they need TorchRL.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import replaystore as rs

if TYPE_CHECKING:
    from replaystore_torchrl._buffer import as_buffer
    from replaystore_torchrl._storage import as_storage

__all__ = ["as_buffer", "as_storage"]

_HOMES = {"as_buffer": "_buffer", "as_storage": "_storage"}


@rs.hookimpl
def replaystore_entries() -> list[rs.Entry]:
    return [
        rs.Entry(
            "checkpointer",
            "torchrl",
            "replaystore_torchrl._checkpointer:TorchRlCheckpointer",
            "Reads checkpoints that TorchRL saved",
        )
    ]


if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
