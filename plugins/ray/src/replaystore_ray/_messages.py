"""What clients and shards send each other."""

from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

import replaystore as rs
from replaystore import formats
from replaystore_ray._options import RayOptions

Array: TypeAlias = NDArray[Any]
#: Stands in an update for the write id of whichever row is in the slot.
ANY_WRITE = -1


class Plan(NamedTuple):
    """What is fixed when the shards start. `arguments` are for each shard's `ReplayBuffer`."""

    name: str
    options: RayOptions
    arguments: dict[str, Any]


class Loss(NamedTuple):
    """A restart of a shard, which lost the `rows` written to it since `checkpoint`."""

    shard: int
    rows: int
    checkpoint: str | None
    version: int | None


class Status(NamedTuple):
    """`epoch` changes with each load or clear. `schema` is JSON."""

    epoch: str
    length: int
    added: int
    schema: str | None
    losses: tuple[Loss, ...]


class Run(NamedTuple):
    """Consecutive rows of one lane: one environment of one writer."""

    lane: int
    rows: int
    continues: bool


class Rows(NamedTuple):
    schema: str
    runs: list[Run]
    columns: rs.Columns


class Update(NamedTuple):
    slots: Array
    write_ids: Array
    priorities: Array


class Receipt(NamedTuple):
    """Where a message's rows went, if the sampler takes priorities."""

    status: Status
    slots: Array | None = None
    write_ids: Array | None = None


class Drawn(NamedTuple):
    status: Status
    total: float
    lowest: float
    columns: rs.Columns
    info: dict[str, Array]


class Piece(NamedTuple):
    """One shard's save. `taken` has the number of each client's last message in it."""

    version: int
    token: str
    taken: dict[str, int] = {}


class Source(NamedTuple):
    """The checkpoint that the shards of an epoch come back from."""

    epoch: str
    location: formats.Location
    version: int
    pieces: list[Piece]
    keep_newest: bool
    allow_pickle: bool
