"""Codecs: the built-in two, registered ones, and a user's pair of functions."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Protocol, runtime_checkable

import lz4.block
import numpy as np
import pydantic
import zstandard

import replaystore as rs
from replaystore.formats import build

_PROBE = bytes(range(256)) + bytes(256)
PROBE_COLUMN = "@codec_probe"


@runtime_checkable
class Codec(Protocol):
    def compress(self, data: bytes) -> bytes: ...
    def decompress(self, data: bytes) -> bytes: ...


class Lz4(rs.Component):
    compress = staticmethod(lz4.block.compress)
    decompress = staticmethod(lz4.block.decompress)


class Zstd(rs.Component):
    class Options(rs.Options):
        level: int = pydantic.Field(default=3, ge=-7, le=22)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._compressor = zstandard.ZstdCompressor(self.options.level)
        self.decompress = zstandard.ZstdDecompressor().decompress

    def compress(self, data: bytes) -> bytes:
        # A copy, because zstandard's result keeps the room that it allocated for the worst case.
        return bytes(memoryview(self._compressor.compress(data)))


def _is_pair(choice: Any) -> bool:
    return isinstance(choice, list | tuple) and len(choice) == 2 and all(map(callable, choice))


def _recorded(choice: Any) -> Any:
    """Code is recorded by its name alone."""
    if choice is None or isinstance(choice, str | Mapping):
        return choice
    parts = choice if _is_pair(choice) else [type(choice)]
    return {"unregistered": [getattr(part, "__qualname__", type(part).__name__) for part in parts]}


CodecChoice = Annotated[Any, pydantic.PlainSerializer(_recorded, when_used="json")]


class Coder:
    """A codec in use by one thread at a time. One that is not ours must prove each round trip."""

    def __init__(self, choice: Any) -> None:
        self._compress: Callable[[bytes], bytes]
        self.decompress: Callable[[bytes], bytes]
        if isinstance(choice, Mapping) and "unregistered" in choice:
            raise rs.ConfigError(
                f"The rows were compressed with {choice['unregistered']}, and a checkpoint holds "
                "no code. Load them into their own type of storage, and give it codec= again, as "
                "in rs.load(url, storage={'codec': (compress, decompress)})."
            )
        if _is_pair(choice):
            (self._compress, self.decompress), trusted = choice, False
        else:
            codec = build("codec", choice, Codec)
            self._compress, self.decompress = codec.compress, codec.decompress
            trusted = type(codec) in (Lz4, Zstd)
        self.compress = self._compress if trusted else self._compress_checked

    def _compress_checked(self, data: bytes) -> bytes:
        try:
            packed = bytes(self._compress(data))
            exact = self.decompress(packed) == data
        except Exception as error:
            raise rs.ConfigError(f"The codec failed on {len(data)} bytes: {error!r}") from error
        if not exact:
            raise rs.ConfigError("The codec does not give back the bytes that it was given.")
        return packed

    def unpack(self, blobs: Any) -> list[bytes]:
        """Decompress stored blobs, which a damaged file may have supplied."""
        try:
            return list(map(self.decompress, blobs))
        except Exception as error:
            raise rs.CorruptionError(f"Stored rows cannot be decompressed: {error!r}") from error

    def probe(self) -> bytes:
        return self.compress(_PROBE)

    def wrote(self, probe: bytes) -> bool:
        """Whether a probe is this codec's. A name alone cannot tell two functions apart."""
        try:
            return self.decompress(probe) == _PROBE
        except Exception:
            return False

    def check(self, probe: bytes) -> None:
        if not self.wrote(probe):
            raise rs.ConfigError("The rows were compressed with another codec than this one.")


def probe_column(coder: Coder | None) -> rs.Columns:
    return {PROBE_COLUMN: np.frombuffer(coder.probe() if coder else b"", np.uint8)}
