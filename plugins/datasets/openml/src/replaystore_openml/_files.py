"""Checks a file, and chooses its reader by what it holds."""

import gzip
import hashlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import replaystore as rs
from replaystore_datasets import open_text
from replaystore_openml._arff import ArffTable
from replaystore_openml._csv import CsvTable
from replaystore_openml._parquet import ParquetTable
from replaystore_openml._tables import Table

_SUFFIXES = {".arff": "arff", ".sparse_arff": "arff", ".parquet": "parquet", ".pq": "parquet"}


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """A table is read more than once, so a gzipped one is unpacked first."""
    if not _starts_with(path, b"\x1f\x8b"):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, path.name.removesuffix(".gz"))
        with gzip.open(path) as packed, plain.open("wb") as out:
            shutil.copyfileobj(packed, out)
        try:
            yield plain
        except (rs.ConfigError, rs.CorruptionError) as error:
            raise type(error)(str(error).replace(str(plain), str(path))) from None


def check_md5(path: Path, expected: str) -> None:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found != expected.lower():
        raise rs.CorruptionError(
            f"{path} has the MD5 {found}, but OpenML lists {expected}. It is damaged. Try again."
        )


def _format(path: Path, encoding: str | None) -> str:
    if _starts_with(path, b"PAR1"):
        return "parquet"
    if named := _SUFFIXES.get(path.suffix.lower()):
        return named
    with open_text(path, encoding) as file:
        start = next((text for line in file if (text := line.strip()) and text[0] != "%"), "")
    return "arff" if start.lower().startswith("@relation") else "csv"


def open_table(path: Path, kind: str | None, expect: Sequence[str], options: Any) -> Table:
    kind = kind or _format(path, options.encoding)
    if kind == "parquet":
        return ParquetTable(path)
    return ArffTable(path, options.encoding) if kind == "arff" else CsvTable(path, expect, options)
