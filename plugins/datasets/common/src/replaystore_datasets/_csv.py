"""Reads CSV files as people save them. Every cell stays text."""

import csv
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import NamedTuple

import replaystore as rs
from replaystore_datasets._text import open_text

_DELIMITERS = ",;\t|"
_HEAD_LINES = 200
_TITLE_ROWS = 10


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def match_column(name: str, names: Iterable[str]) -> str | None:
    """The column that `name` means: as it is spelt, or else ignoring case and Unicode form."""
    alike = [other for other in names if _folded(other) == _folded(name)]
    found = [other for other in alike if other == name] or alike
    if len(found) > 1:
        raise rs.ConfigError(f"{name!r} could mean any of the columns {found}. Rename one.")
    return found[0] if found else None


class _Header(NamedTuple):
    #: How well the file reads with this delimiter. Greater is better.
    fit: tuple[int, ...]
    delimiter: str
    line: int


def _extent(cells: Sequence[str]) -> int:
    """The count of cells, less the empty ones with which a spreadsheet pads a row."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return end


def _find_header(head: list[str], delimiter: str, expected: set[str]) -> _Header | None:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    rows: dict[int, list[str]] = {}
    line, after_gap = 1, None
    for cells in reader:
        if _extent(cells):
            rows[line] = cells
        elif rows and after_gap in (None, line):
            after_gap = reader.line_num + 1
        line = reader.line_num + 1
    if not rows:
        return None
    extents = {line: _extent(cells) for line, cells in rows.items()}
    counts = Counter(extent for extent in extents.values() if extent > 1)
    usual = max(counts, key=lambda extent: (counts[extent], extent), default=1)
    first_full = next(line for line in rows if extents[line] >= usual)
    after_comments = next((line for line in rows if not rows[line][0].startswith("#")), None)
    # A row of data may happen to hold an expected name. So one name is enough only after a title,
    # which is narrower than the table or set apart from it.
    known = {
        line: count
        for line in [*islice(rows, _TITLE_ROWS), first_full]
        if (count := len(expected.intersection(map(_folded, rows[line])))) > 1
        or line <= first_full
        or line in (after_gap, after_comments)
        or usual == 1
    }
    best = max(known, key=lambda line: (known[line], extents[line]))
    best = best if known[best] else first_full
    even = sum(line >= best and len(cells) == len(rows[best]) for line, cells in rows.items())
    # Decimal commas can split every line evenly, but semicolons and tabs are rare inside cells.
    rare = extents[best] > 1 and delimiter in ";\t"
    return _Header((known[best], extents[best] > 1, even, rare, extents[best]), delimiter, best)


class Table:
    """Iterates once over each row's first line number and its cells, one for each of `names`."""

    def __init__(self, path: object, lines: Iterator[str], header: _Header) -> None:
        self._path, self.delimiter = path, header.delimiter
        #: The header's line number.
        self.line = header.line
        first = next(lines)
        # A space that starts a cell is part of its text, unless the header is typed that way too.
        spaced = 0 < first.count(f"{self.delimiter} ") == first.count(self.delimiter)
        self._rows = self._parsed(chain([first], lines), spaced)
        _, self._header = next(self._rows)
        self.names = [name.strip() for name in self._header[: _extent(self._header)]]

    def _parsed(self, lines: Iterable[str], spaced: bool) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=spaced, strict=True)
        line = self.line
        try:
            for cells in reader:
                yield line, cells
                line = self.line + reader.line_num
        except csv.Error as error:
            raise rs.CorruptionError(
                f"{self._path}, line {line}: a quoted cell is not closed where it ends ({error}). "
                'Inside one, write a quotation mark twice: "".'
            ) from None

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        width = len(self.names)
        for line, cells in self._rows:
            if not (extent := _extent(cells)):
                continue
            if extent > width or len(cells) < width:
                advice = f" Quote any cell that holds {self.delimiter!r}." if extent > width else ""
                raise rs.CorruptionError(
                    f"{self._path}, line {line}: the header on line {self.line} has {width} "
                    f"columns, but this row has {max(extent, min(len(cells), width))}.{advice}"
                )
            if width > 1 and cells[1:] == self._header[1:] and self._repeats(cells[0]):
                raise rs.CorruptionError(
                    f"{self._path}, line {line}: the header appears again. Delete that line."
                )
            yield line, cells[:width]

    def _repeats(self, first_cell: str) -> bool:
        """Joining two files leaves the second one's byte-order mark before its header."""
        return first_cell.strip('\ufeff" ') == self.names[0]


@contextmanager
def open_csv(
    path: str | os.PathLike[str],
    expect: Iterable[str] = (),
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Iterator[Table]:
    """Stream a table, passing over a title and blank rows.

    `expect` holds names that help to find the header and the delimiter. Any may be absent.
    """
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise rs.ConfigError(f"A delimiter is one character, such as ';', not {delimiter!r}.")
    # The limit is the whole process's, and its default is less than a long document.
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))
    with open_text(path, encoding) as file:
        head = list(islice(file, _HEAD_LINES))
        if head and (declared := re.match(r'"?sep=([^"\n])', head[0])):  # Excel's convention.
            delimiter, head[0] = delimiter or declared[1], "\n"
        expected = set(map(_folded, expect))
        found = [_find_header(head, each, expected) for each in delimiter or _DELIMITERS]
        header = max(filter(None, found), key=lambda header: header.fit, default=None)
        if header is None:
            raise rs.CorruptionError(f"{path} is empty: it has no header.")
        yield Table(path, chain(head[header.line - 1 :], file), header)
