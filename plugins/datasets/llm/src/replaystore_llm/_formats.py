"""Recognises TRL's dataset types, and brings their variants to one form."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import replaystore as rs
from replaystore_datasets import match_column
from replaystore_llm._tokenizers import common_length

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
Row = dict[str, Any]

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
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_PRINTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class BadRecord(Exception):
    """Its reader adds the file and the line."""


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
        tools = _parsed(row.pop("tools", None) or None, "tools")
        explicit, row = "prompt" in row, _standard(row)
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
            "columns={'prompt': ..., 'completion': ...} or the like, or give kind= one of: "
            f"{', '.join(_NEEDS)}."
        )


def _standard(row: Row) -> Row:
    for column, value in row.items():
        row[column] = _CHECKS.get(column, _text_or_messages)(value, column)
    if "completions" in row:
        _text(row["prompt"], "prompt")
        if (steps := len(row["completions"])) != len(row["labels"]):
            raise BadRecord(f"there are {steps} completions and {len(row['labels'])} labels")
    answers = [column for column in ("completion", "chosen", "rejected") if column in row]
    prompt = row.get("prompt")
    if any(isinstance(value, list) for value in (prompt, *map(row.get, answers))):
        for column in answers:
            if isinstance(row[column], str):
                row[column] = [{"role": "assistant", "content": row[column]}]
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if prompt and answers and all(_repeats(row[column], prompt) for column in answers):
            # The answers are whole conversations, and the prompt is a copy of their start.
            for column in answers:
                if prompt[0]["role"] == "system" != row[column][0]["role"]:
                    row[column] = [prompt[0], *row[column]]
            if "chosen" in row:
                prompt = None
            else:
                turns = row["completion"]
                end = [*map(_trimmed, turns)].index(_trimmed(prompt[-1])) + 1
                prompt, row["completion"] = turns[:end], turns[end:]
    if prompt is None and "chosen" in row:
        return _with_common_prompt(row["chosen"], row["rejected"])
    return row if prompt is None else {"prompt": prompt} | row | {"prompt": prompt}


def _repeats(answer: list[Row], prompt: list[Row]) -> bool:
    earlier = map(_trimmed, answer[:-1])
    return answer[0]["role"] in ("system", "user") and _trimmed(prompt[-1]) in earlier


def _trimmed(message: Row) -> Row:
    """For comparing alone: a copy of a prompt often differs in the space around it."""
    content = message.get("content")
    return message | {"content": content.strip()} if isinstance(content, str) else message


def _with_common_prompt(chosen: Any, rejected: Any) -> Row:
    if isinstance(chosen, str):
        end = len(chosen[: common_length(chosen, rejected)].removesuffix(" "))
    else:
        most = min(len(chosen), len(rejected)) - 1
        end = common_length(chosen[:most], rejected)
    return {"prompt": chosen[:end], "chosen": chosen[end:], "rejected": rejected[end:]}


def _text(value: Any, column: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{column!r} should be text, not {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRecord(f"{column!r} holds half of a surrogate pair") from None
    return value


def _text_or_messages(value: Any, column: str) -> Any:
    return _messages(value, column) if isinstance(value, list) else _text(value, column)


def _parsed(value: Any, column: str) -> Any:
    """A list, which a CSV cell holds as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise BadRecord(f"{column!r} should be a list, or one as JSON, not {value!r:.60}") from None


def _listed(value: Any, column: str) -> list[Any]:
    if not isinstance(value := _parsed(value, column), list) or not value:
        raise BadRecord(f"{column!r} should be a list that is not empty, not {value!r:.60}")
    return value


def _messages(value: Any, column: str) -> list[Row]:
    messages = []
    for given in _listed(value, column):
        items = given.items() if isinstance(given, dict) else ()
        message = {key: item for key, item in items if item is not None}
        for key, other in (("role", "from"), ("content", "value")):
            for name in [] if key in message else list(message):
                if name.strip().lower() in (key, other):
                    message[key] = message.pop(name)
        if not isinstance(role := message.get("role"), str) or len(message) < 2:
            raise BadRecord(f"a message in {column!r} needs a role and content: {given!r:.80}")
        if not isinstance(content := message.get("content", ""), list):
            _text(content, f"{column}.content")
        role = role.strip().lower()
        messages.append(message | {"role": _ROLES.get(role, role)})
    return messages


def _truth(value: Any, column: str) -> bool:
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
        raise BadRecord(
            f"{column!r} should be true or false, not {value!r:.60}. If it is no verdict on the "
            "completion, pass kind='completion'"
        )
    return truth


_CHECKS: dict[str, Any] = {
    "text": _text,
    "messages": _messages,
    "label": _truth,
    "labels": lambda value, column: [_truth(item, column) for item in _listed(value, column)],
    "completions": lambda value, column: [_text(item, column) for item in _listed(value, column)],
}
