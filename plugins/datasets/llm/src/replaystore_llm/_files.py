"""Reads the records of JSON Lines, JSON, CSV, text, parquet and Arrow files."""

import gzip
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

import replaystore as rs
from replaystore_datasets import match_column, open_csv, open_text
from replaystore_llm._splits import suffix_of

#: Each record, after its place in the file, such as "line 3".
Records = Iterator[tuple[str, Any]]

_ROWS_AT_ONCE = 1024
_SPACE = re.compile(r"\s*")


def read_records(
    path: Path, name: str, wanted: Sequence[str] | None, **text_options: str | None
) -> Records:
    """Columns that are not `wanted`, such as images, may be left unread and given as None."""
    with path.open("rb") as file:
        magic = file.read(6)
    suffix, encoding = suffix_of(name), text_options["encoding"]
    if magic.startswith(b"\x1f\x8b"):
        with tempfile.TemporaryDirectory() as folder:
            unpacked = Path(folder, PurePosixPath(name).name)
            with gzip.open(path) as packed, unpacked.open("wb") as target:
                shutil.copyfileobj(packed, target)
            yield from read_records(unpacked, name, wanted, **text_options)
    elif suffix in (".parquet", ".arrow", ".feather") or magic.startswith(
        (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
    ):
        yield from _arrow(path, magic, suffix, wanted)
    elif suffix in (".csv", ".tsv"):
        with open_csv(path, expect=wanted or (), **text_options) as table:
            for column in wanted or ():
                match_column(column, table.names)  # A dict would hide a repeated name.
            for line, cells in table:
                yield f"line {line}", dict(zip(table.names, cells, strict=True))
    else:
        with open_text(path, encoding=encoding) as text:
            lines = enumerate(text, 1)
            if suffix == ".txt":
                filled = ((n, line) for n, line in lines if line.strip())
                yield from ((f"line {n}", {"text": line.rstrip("\r\n")}) for n, line in filled)
            else:
                yield from _json(lines, name)


def _json(lines: Iterator[tuple[int, str]], name: str) -> Records:
    """Files called .json often hold JSON Lines, and the other way round."""
    first = True
    for number, line in lines:
        # Joining files with `cat` leaves their byte-order marks inside.
        if not (line := line.removeprefix("\ufeff")).strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            if not first:
                raise _not_json(name, number, error) from None
            record = None
        if first and not isinstance(record, dict):
            whole = "".join(chain([line], (rest for _, rest in lines)))
            yield from _documents("\n" * (number - 1) + whole, name)
            return
        first = False
        yield f"line {number}", record


def _documents(text: str, name: str) -> Records:
    decoder, end, count = json.JSONDecoder(), 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _not_json(name, error.lineno, error) from None
        for record in value if isinstance(value, list) else [value]:
            count += 1
            yield f"record {count}", record


def _not_json(name: str, line: int, error: json.JSONDecodeError) -> Exception:
    return rs.CorruptionError(f"{name}, line {line} is not valid JSON: {error.msg}.")


def _arrow(path: Path, magic: bytes, suffix: str, wanted: Sequence[str] | None) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def chosen(names: list[str]) -> list[str]:
        found = {match_column(column, names) for column in wanted or names}
        return [name for name in names if name in found]

    with pa.memory_map(str(path)) as file:
        batches: Any
        if magic.startswith(b"PAR1") or (suffix == ".parquet" and magic != b"ARROW1"):
            table = pq.ParquetFile(file)
            names = table.schema_arrow.names
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=chosen(names) or names[:1])
        elif magic == b"ARROW1":
            table = pa.ipc.open_file(file)
            names, batches = (
                table.schema.names,
                map(table.get_batch, range(table.num_record_batches)),
            )
        else:
            batches = pa.ipc.open_stream(file)
            names = batches.schema.names
        blank, columns, count = dict.fromkeys(names), chosen(names), 0
        for batch in batches:
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                for row in batch.slice(start, _ROWS_AT_ONCE).select(columns).to_pylist():
                    count += 1
                    yield f"record {count}", blank | _without_nulls(row)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct in a column each field that any of them has."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
