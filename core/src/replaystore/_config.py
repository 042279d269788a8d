"""Reads experiment configs."""

import codecs
import inspect
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from replaystore._buffer.buffer import ReplayBuffer
from replaystore._errors import ConfigError, suggest
from replaystore._plugins.options import AMBIGUOUS_NUMBER, plain


def from_config(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    section: str | None = None,
    **overrides: Any,
) -> ReplayBuffer:
    """Build a buffer from a YAML, TOML or JSON file or a mapping, keyed as `ReplayBuffer` is.

    `section` names the part of a larger config that describes the buffer, with dots between
    levels. Keyword arguments replace the config's own, and can supply callables.
    """
    if isinstance(config, Mapping):
        origin, settings = "The config", config
    else:
        origin, settings = os.fspath(config), _read(Path(config).expanduser())
    for part in section.split(".") if section else ():
        names = list(map(str, settings)) if isinstance(settings, Mapping) else []
        if part not in names:
            raise ConfigError(f"{origin} has no section {part!r}. {suggest(part, names)}")
        settings = settings[part]
    if not isinstance(settings, Mapping):
        raise ConfigError(f"{origin} must map keys such as 'storage' to values.")
    settings = plain(settings) | overrides
    known = inspect.signature(ReplayBuffer).parameters
    for key in settings:
        if key not in known:
            nested = isinstance(settings[key], Mapping) and "storage" in settings[key]
            hint = f"To read that part, pass section={key!r}." if nested else suggest(key, known)
            raise ConfigError(f"{origin} has the unknown key {key!r}. {hint}")
    if "storage" not in settings:
        raise ConfigError(f"{origin} needs the key 'storage'.")
    return ReplayBuffer(**settings)


def _read(path: Path) -> Any:
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ConfigError(f"{path}: a config's name must end in one of {', '.join(_PARSERS)}.")
    try:
        raw = path.read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
        return parse(re.sub(r"\r\n?", "\n", text))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result


def _float(text: str) -> float | str:
    """Leave "100.000" as text: a float option reads it, and a count refuses it."""
    return text if AMBIGUOUS_NUMBER.fullmatch(text) else float(text)


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and reads neither 010 as octal nor 1:30 as base 60."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)

    def integer(self, node: yaml.ScalarNode) -> int | str:
        if re.fullmatch(r"0\d+", node.value):
            return int(node.value)
        return str(node.value) if ":" in node.value else self.construct_yaml_int(node)

    def real(self, node: yaml.ScalarNode) -> float | str:
        ambiguous = AMBIGUOUS_NUMBER.fullmatch(node.value)
        return str(node.value) if ambiguous else self.construct_yaml_float(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.real)

_PARSERS: dict[str, Callable[[str], Any]] = {
    ".yaml": lambda text: yaml.load(text, _Loader),
    ".yml": lambda text: yaml.load(text, _Loader),
    ".toml": lambda text: tomllib.loads(text, parse_float=_float),
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique, parse_float=_float),
}
