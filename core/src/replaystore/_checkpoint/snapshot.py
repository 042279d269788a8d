"""A storage's rows and a buffer's state at one moment, as a checkpointer wants them."""

import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from replaystore._checkpoint.hooks import HookSet, run_saving
from replaystore._checkpoint.manifest import MAIN, BufferRecord, Manifest, Table, rows_of
from replaystore._checkpoint.objects import encode_objects
from replaystore._checkpoint.progress import with_progress
from replaystore._checkpoint.row_functions import apply_functions
from replaystore._checkpoint.state import split_state
from replaystore._data.dtypes import Columns
from replaystore._data.schema import Schema
from replaystore._plugins.components import Spec, describe
from replaystore._protocols import Storage
from replaystore._storage.frozen import FrozenRows

_REMEMBERED_SAVES = 64


class LiveSnapshot:
    """Make it with the storage locked. The rows are read later, when they are asked for."""

    def __init__(
        self,
        storage: Storage,
        frozen: FrozenRows,
        buffer: tuple[BufferRecord, dict[str, Any]] | None,
        checkpointer: Spec,
        hooks: HookSet,
        allow_pickle: bool,
    ) -> None:
        frozen.begin()
        self._storage, self._frozen, self._checkpointer = storage, frozen, checkpointer
        self._hooks, self._allow_pickle = hooks, allow_pickle
        self._arrays: Columns = {}
        self._record = buffer[0] if buffer else None
        self._state = split_state(buffer[1], self._arrays) if buffer else None
        self._token, self._created = secrets.token_hex(8), datetime.now(UTC).isoformat()
        if not hooks.on_save:
            remember_save(storage, self._token)

    @cached_property
    def _mapped(self) -> tuple[Schema | None, Iterator[Columns]]:
        schema, chunks = self._frozen.schema, self._frozen.chunks()
        return apply_functions(self._hooks.on_save, schema, chunks) if schema else (None, chunks)

    @cached_property
    def manifest(self) -> Manifest:
        frozen = self._frozen
        table = Table(
            storage=describe("storage", self._storage),
            capacity=self._storage.capacity,
            row_schema=self._mapped[0],
            length=frozen.length,
            cursor=frozen.cursor,
            write_id=frozen.write_id,
            added=frozen.added,
            hooks=[describe("hook", hook) for hook in self._hooks.chain],
            buffer=self._record,
            state=self._state,
        )
        return Manifest(
            token=self._token,
            created=self._created,
            checkpointer=self._checkpointer,
            tables={MAIN: table},
        )

    def changed_rows(self, stream: str, since: Manifest) -> int | None:
        # Only a save made or loaded by this very storage is known to share its history.
        known = self._storage.ledger.saves.get(since.token)
        if stream != rows_of(MAIN) or known is None or known[0] != self._frozen.generation:
            return None
        hooks = self.manifest.tables[MAIN].hooks
        repeatable = all(hook.registered for hook in hooks) and not self._hooks.on_save
        if not repeatable or hooks != since.tables[MAIN].hooks:
            return None
        return self._frozen.count_since(known[1])

    def chunks(self, stream: str, since: Manifest | None = None) -> Iterator[Columns]:
        if stream != rows_of(MAIN):
            return iter([self._arrays] if self._arrays else [])
        (schema, chunks), rows = self._mapped, self._frozen.length
        if schema is None:
            return chunks
        if since is not None:
            write_id = since.tables[MAIN].write_id
            chunks, rows = self._frozen.chunks(write_id), self._frozen.count_since(write_id)
        chunks = (encode_objects(chunk, schema, self._allow_pickle) for chunk in chunks)
        return run_saving(self._hooks.chain, with_progress(chunks, rows, "Saving"))


def remember_save(storage: Storage, token: str) -> None:
    """Note that the save with this token holds exactly the rows that the storage holds now."""
    ledger = storage.ledger
    ledger.saves[token] = ledger.generation, ledger.newest_write_id
    if len(ledger.saves) > _REMEMBERED_SAVES:
        del ledger.saves[next(iter(ledger.saves))]
