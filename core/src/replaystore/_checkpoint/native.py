"""The default format: each segment is a folder of chunk files."""

from collections.abc import Iterator

import pydantic

from replaystore._checkpoint.catalog import File
from replaystore._checkpoint.chunk_file import decode_chunk, encode_chunk
from replaystore._checkpoint.document import checksum
from replaystore._checkpoint.folder import FolderCheckpointer, read_file
from replaystore._checkpoint.location import Location
from replaystore._checkpoint.parallel import map_ahead
from replaystore._data.dtypes import Columns


class Native(FolderCheckpointer):
    """Saves only the rows that changed. `transfers` files are written or read at a time."""

    class Options(FolderCheckpointer.Options):
        transfers: int = pydantic.Field(default=4, ge=1, le=64)

    layout = "native"
    incremental = True

    def write_segment(self, folder: Location, chunks: Iterator[Columns]) -> list[File]:
        def write(item: tuple[int, Columns]) -> File:
            name, parts = f"{item[0]:06}.chunk", encode_chunk(item[1])
            file = File(name=name, size=sum(map(len, parts)), xxh3=checksum(*parts))
            (folder / name).write(parts)
            return file

        return list(map_ahead(write, enumerate(chunks), self.options.transfers))

    def read_segment(self, folder: Location, files: list[File]) -> Iterator[Columns]:
        def read(file: File) -> Columns:
            return decode_chunk(read_file(folder, file), str(folder / file.name))

        return map_ahead(read, files, self.options.transfers)
