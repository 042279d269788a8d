"""What a save says about itself, in any format, and what checkpointers exchange with core."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, Self

import pydantic

from replaystore._data.dtypes import Columns
from replaystore._data.schema import Record, Schema
from replaystore._plugins.components import Spec

Counter = Annotated[int, pydantic.Field(ge=0, lt=2**62)]
MAIN = "main"


class BufferRecord(Record):
    """How the buffer was set up. Callables are recorded by name alone."""

    sampler: Spec
    writer: Spec
    settings: dict[str, Any]
    transforms: list[str] = []
    collate_fn: str | None = None


class Table(Record):
    """One storage's rows, and the buffer around it if there was one.

    `hooks` is the chain that the rows went through, in saving order. `state` is JSON in which
    `{"@array": name}` stands for a column of the table's state stream.
    """

    storage: Spec
    capacity: Counter | None
    row_schema: Schema | None
    length: Counter
    cursor: Counter
    write_id: Counter
    added: Counter
    hooks: list[Spec] = pydantic.Field(default=[], max_length=64)
    buffer: BufferRecord | None = None
    state: Any = None

    @pydantic.model_validator(mode="after")
    def _counts_agree(self) -> Self:
        full = self.length == self.capacity
        if (
            self.length
            > min(self.write_id, self.length if self.capacity is None else self.capacity)
            or not (self.cursor < self.length if full else self.cursor == self.length)
            or (self.length and self.row_schema is None)
        ):
            raise ValueError("the length, capacity, cursor, write id and schema contradict")
        return self


class Manifest(Record):
    """One save. `token` is unique to it; `created` is an ISO 8601 time."""

    token: str = pydantic.Field(pattern=r"^[0-9a-f]{16}$")
    created: str
    checkpointer: Spec
    tables: dict[Annotated[str, pydantic.Field(pattern=r"^[a-z0-9_.]{1,100}$")], Table]

    @property
    def streams(self) -> list[str]:
        """The names of the chunk streams that make up the save."""
        return [stream for table in self.tables for stream in (rows_of(table), state_of(table))]

    @pydantic.model_validator(mode="after")
    def _has_main_table(self) -> Self:
        if MAIN not in self.tables:
            raise ValueError(f"there is no table {MAIN!r}")
        return self


def rows_of(table: str) -> str:
    return f"{table}-rows"


def state_of(table: str) -> str:
    return f"{table}-state"


class Snapshot(Protocol):
    """A save in the making. Each of the manifest's streams can be read once."""

    @property
    def manifest(self) -> Manifest: ...

    def changed_rows(self, stream: str, since: Manifest) -> int | None:
        """How many rows differ from an earlier save, or None if the stream cannot build on it."""

    def chunks(self, stream: str, since: Manifest | None = None) -> Iterator[Columns]:
        """The stream's chunks, or only those of the rows that differ from an earlier save."""


@dataclass(frozen=True)
class Saved:
    """An open save.

    `segments(stream)` gives the stream's segments, newest first, by names that are unique across
    versions. Their chunks are read, and checked, as they are iterated. `path` is where the rows
    are, and `size` is in bytes.
    """

    manifest: Manifest
    segments: Callable[[str], Mapping[str, Iterator[Columns]]]
    path: str
    size: int
    version: int = 1
    versions: Sequence[int] = (1,)
