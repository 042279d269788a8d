"""Lists what programs can rely on: one entry for each name, with a signature if it is called."""

import argparse
import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

import pydantic
from repository import ROOT, distributions_in

import replaystore as rs
from replaystore._cli import make_parser
from replaystore._plugins.registry import registry
from replaystore_datasets._metadata import Metadata
from replaystore_datasets._statistics import Statistics

MODULES = ["replaystore", "replaystore.formats", "replaystore.testing", "replaystore_ray.testing"]
_MANUAL = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/**/*.md"))
_SPECIAL = {f"__{name}__" for name in ("call", "contains", "enter", "iter", "len")}
_SPECIAL |= {f"__{verb}item__" for verb in ("get", "set", "del")}
_PLAIN = (type(None), bool, int, float, str)


class Promise(NamedTuple):
    name: str
    signature: str = ""
    #: Whether it has to be recorded. The rest is checked only if it once was.
    offered: bool = True


def surface() -> Iterator[Promise]:
    plugins = distributions_in(ROOT / "plugins")
    for plugin in plugins:
        yield Promise(f"extra {plugin.name.removeprefix('replaystore-').replace('_', '-')}")
    for module in [*MODULES, *(package for plugin in plugins for package in plugin.packages)]:
        for name in import_module(module).__all__:
            yield from _export(f"{module}.{name}", getattr(sys.modules[module], name))
    buffer = rs.ReplayBuffer("list")
    yield from _members("replaystore.Storage.ledger", type(buffer.storage.ledger))
    yield from _members("replaystore.ReplayBuffer.settings", type(buffer.settings))
    yield from _members("storage dataset.metadata", Metadata)
    yield from _members("storage dataset.statistics", Statistics)
    yield from _components({"replaystore-core", *(plugin.name for plugin in plugins)})


def _export(name: str, value: Any) -> Iterator[Promise]:
    if not inspect.isclass(value):
        yield Promise(name, _signature(value) if inspect.isfunction(value) else "")
        return
    protocol = vars(value).get("_is_protocol", False)
    if issubclass(value, pydantic.BaseModel):
        yield Promise(name, _fields(value))
    elif issubclass(value, rs.Component):
        yield Promise(name, _fields(value.Options))
    else:
        built_in = protocol or issubclass(value, Exception | bytes)
        yield Promise(name, "" if built_in else _signature(value))
    for base in value.__mro__[1:-1]:
        private = base.__module__.startswith("replaystore") and base.__name__ not in dir(rs)
        if not private and base.__module__.partition(".")[0] not in ("abc", "pydantic", "typing"):
            yield Promise(f"{name} extends {base.__name__}", offered=base in value.__bases__)
    members = list(_members(name, value))
    yield from members
    # As parameters with no default, so that asking more of a subclass counts as a break.
    required = getattr(value, "__abstractmethods__", ())
    required = [member.name.rpartition(".")[2] for member in members] if protocol else required
    if required:
        yield Promise(f"{name} asks for", f"(*, {', '.join(sorted(required))})")


def _components(owners: set[str]) -> Iterator[Promise]:
    inherited = {member.name for member in _members("", rs.BaseStorage)}
    commands = []
    for entry in [entry for entry, owner in registry().offers if owner in owners]:
        if entry.kind == "command":
            commands.append(entry.name)
            continue
        cls, name = registry().resolve(entry.kind, entry.name), f"{entry.kind} {entry.name}"
        yield Promise(name, _fields(cls.Options))
        for member in _members("", cls) if entry.kind in ("storage", "sampler") else ():
            if member.name not in inherited:
                offered = _documented(entry.kind + member.name)
                yield Promise(name + member.name, member.signature, offered)
    for command in commands:  # A plugin's arguments are added only when it is about to run.
        yield from _flags("command replaystore", make_parser([command]))


def _flags(name: str, parser: argparse.ArgumentParser) -> Iterator[Promise]:
    positional = []
    for action in parser._actions:  # noqa: SLF001
        if isinstance(action.choices, dict):
            for command, inner in action.choices.items():
                yield from _flags(f"{name} {command}", inner)
        elif not action.option_strings:
            positional.append(action.dest if action.required else f"{action.dest}=...")
        elif action.dest != "help":
            value = "" if action.nargs == 0 else "value"
            yield from (Promise(f"{name} {flag}", f"({value})") for flag in action.option_strings)
    if len(parser._actions) > 1:  # noqa: SLF001
        yield Promise(name, f"({', '.join(positional)})")


def _members(owner: str, cls: type) -> Iterator[Promise]:
    """What we wrote in a class and its bases. A plugin's attributes count if documented."""
    declared: set[str] = set()
    assigned: set[str] = set()
    for base in cls.__mro__:
        if base.__module__.startswith("replaystore"):
            for name, in_body in _written_in(base):
                in_core = base.__module__.startswith("replaystore.")
                (declared if in_body or in_core else assigned).add(name)
    for name in sorted(declared | assigned):
        if name.startswith(("_", "test_", "model_")) and name not in _SPECIAL:
            continue
        member = inspect.getattr_static(cls, name, None)
        method = inspect.isfunction(getattr(member, "__func__", member))
        bound = isinstance(member, classmethod | staticmethod)
        signature = _signature(getattr(cls, name), skip=0 if bound else 1) if method else ""
        yield Promise(f"{owner}.{name}", signature, name in declared or _documented(f".{name}"))


def _written_in(cls: type) -> Iterator[tuple[str, bool]]:
    """From the source, because decorators such as `tensorclass` add members that are not ours."""
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    for node in definition.body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        for name in (getattr(target, "id", getattr(target, "name", "")) for target in targets):
            yield from [(name, True)] if name else []
    for node in ast.walk(definition):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr, False


def _documented(text: str) -> bool:
    return re.search(rf"{re.escape(text)}\b", _MANUAL) is not None


def _signature(function: Any, skip: int = 0) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in list(inspect.signature(function).parameters.values())[skip:]
    ]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _fields(model: type[pydantic.BaseModel]) -> str:
    fields = [
        (field.alias or name) + ("" if field.is_required() else f"={_default(field.default)!r}")
        for name, field in model.model_fields.items()
    ]
    return f"(*, {', '.join(fields)})".replace("=Ellipsis", "=...") if fields else "()"


def _default(value: Any) -> Any:
    """Only a plain default is compared between releases."""
    items = value if type(value) is tuple else [value]
    plain = value is inspect.Parameter.empty or all(type(item) in _PLAIN for item in items)
    return value if plain else ...
