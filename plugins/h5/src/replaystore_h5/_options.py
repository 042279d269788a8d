"""Options that the checkpointer and the storage share."""

from typing import Annotated, Any, Literal, Self

import pydantic

import replaystore as rs

MAX_CHUNK_BYTES = 64 << 20


class Codec(rs.Options):
    """One of HDF5's own filters. `shuffle` reorders bytes first, which suits numbers."""

    type: Literal["gzip", "lzf"]
    level: int | None = pydantic.Field(default=None, ge=0, le=9)
    shuffle: bool = False

    @pydantic.model_validator(mode="after")
    def _has_levels(self) -> Self:
        if self.level is not None and self.type != "gzip":
            raise ValueError("only gzip has a 'level'")
        return self


def _as_mapping(choice: Any) -> Any:
    return {"type": choice} if isinstance(choice, str) else choice


class DatasetOptions(rs.Options):
    """`chunk_bytes` bounds a chunk, which holds whole rows."""

    codec: Annotated[Codec | None, pydantic.BeforeValidator(_as_mapping)] = None
    chunk_bytes: rs.Count | None = pydantic.Field(default=None, le=MAX_CHUNK_BYTES)
