"""Recognises TRL's dataset types by their columns."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import replaystore as rs
from replaystore_datasets import match_column
from replaystore_llm._records import BadRecord, Row, parsed, standard

Kind = Literal["preference", "stepwise", "unpaired", "completion", "chat", "prompt", "text"]
Column = Literal[
    "text",
    "messages",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "label",
    "completions",
    "labels",
    "tools",
]

# The first that fits is taken.
_NEEDS: dict[Kind, tuple[str, ...]] = {
    "preference": ("chosen", "rejected"),
    "stepwise": ("prompt", "completions", "labels"),
    "unpaired": ("prompt", "completion", "label"),
    "completion": ("prompt", "completion"),
    "chat": ("messages",),
    "prompt": ("prompt",),
    "text": ("text",),
}
_SPELLINGS = {column: [column] for needs in _NEEDS.values() for column in needs} | {
    "chosen": ["chosen", "chosen_response"],
    "rejected": ["rejected", "rejected_response"],
    "completion": ["completion", "response"],
    "messages": ["messages", "conversations", "conversation"],
    "tools": ["tools"],
}
_PRINTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


class Layout:
    """Reads records of one kind, which the first record decides unless the user has."""

    def __init__(
        self, kind: Kind | None, renamed: Mapping[str, str], keep: Sequence[str], separator: str
    ) -> None:
        self._asked, self._renamed, self._keep, self._separator = kind, renamed, keep, separator
        self.kind = kind
        self.conversational: bool | None = None
        self.ignored: set[str] = set()
        self._spellings = _SPELLINGS | {column: [name] for column, name in renamed.items()}
        self.wanted = [*(name for names in self._spellings.values() for name in names), *keep]
        self._names: tuple[str, ...] | None = None
        self._columns: dict[str, str] = {}
        self._kept: dict[str, str | None] = {}

    def read(self, record: Any, untyped: bool) -> tuple[Row, Row]:
        """The row in its kind's standard form, and the other columns to keep.

        In an `untyped` file, text cannot be told from a list that was written out as text.
        """
        if not isinstance(record, dict):
            raise BadRecord(f"expected an object with named columns, not {record!r:.60}")
        if (names := tuple(record)) != self._names:
            self._match(names)
        row = {column: record[name] for column, name in self._columns.items()}
        for column in ("prompt", "completion", "chosen", "rejected") if untyped else ():
            if _PRINTED_MESSAGES.match(row.get(column, "")):
                raise BadRecord(
                    f"{column!r} looks like a list of messages, but in CSV it would be read as "
                    "text. Save the data as JSON Lines or parquet"
                )
        tools = parsed(row.pop("tools", None) or None, "tools")
        explicit, row = "prompt" in row, standard(row)
        # The answers' common start may end inside a word, which a separator would break.
        if explicit and isinstance(row["prompt"], str):
            row["prompt"] += self._separator
        conversational = isinstance(row.get("prompt", row.get("messages")), list)
        if self.conversational is None:
            self.conversational = conversational
        elif conversational != self.conversational:
            raise BadRecord("some records hold plain text and others hold lists of messages")
        kept = {column: record.get(name) for column, name in self._kept.items()}
        return row | ({"tools": tools} if conversational else {}), kept

    def _match(self, names: tuple[str, ...]) -> None:
        found = {column: match_column(name, names) for column, name in self._renamed.items()}
        free = [name for name in names if name not in found.values()]
        for column in self._spellings.keys() - self._renamed.keys():
            matches = (match_column(name, free) for name in self._spellings[column])
            found[column] = next(filter(None, matches), None)
        columns = {column: name for column, name in found.items() if name is not None}
        answered = columns.keys() & {"completion", "chosen", "completions", "messages"}
        if {"prompt", "label"} <= columns.keys() and not answered and self.kind != "unpaired":
            columns["completion"] = columns.pop("label")  # As CarperAI has it.
        self._kept = {name: match_column(name, names) for name in self._keep}
        if self._names is None:
            absent = [name for c, name in self._renamed.items() if c != "tools" and not found[c]]
            if absent := absent + [name for name, match in self._kept.items() if not match]:
                raise rs.ConfigError(f"There is no column {absent[0]!r} among {list(names)}.")
        self.kind = self.kind or self._recognise(set(columns), names)
        if missing := [column for column in _NEEDS[self.kind] if column not in columns]:
            raise BadRecord(f"{self.kind} data needs {missing}, but the columns are {list(names)}")
        if not self._asked and (kind := self._recognise(set(columns), names)) != self.kind:
            raise BadRecord(f"this is {kind} data, after {self.kind} data. Choose with kind=")
        optional = ("prompt", "tools") if self.kind == "preference" else ("tools",)
        self._columns = {c: columns[c] for c in (*_NEEDS[self.kind], *optional) if c in columns}
        self.ignored |= set(names) - {*self._columns.values(), *self._kept.values()}
        self._names = names

    def _recognise(self, columns: set[str], names: Sequence[str]) -> Kind:
        # What the user has renamed, they mean to use.
        meant = self._renamed.keys() - {"tools", "prompt"}
        for kind, needs in _NEEDS.items():
            if columns.issuperset(needs) and meant.issubset(needs):
                # An answer beside a bare prompt is more likely a misnamed column than a spare one.
                answers = columns & {"chosen", "rejected", "completion", "completions", "text"}
                if meant or kind not in ("prompt", "text") or answers <= set(needs):
                    return kind
                break
        raise rs.ConfigError(
            f"The columns {list(names)} do not show what kind of data this is. Name them with "
            "rename={'question': 'prompt', 'answer': 'completion'} or the like, or give kind= "
            f"one of: {', '.join(_NEEDS)}."
        )
