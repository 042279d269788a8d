"""Reads a checkpoint in one pass, without holding its rows."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import replaystore as rs
from replaystore import formats
from replaystore_plot._live import live_section
from replaystore_plot._report import Report, Section
from replaystore_plot._section import make_section
from replaystore_plot._sketch import LOAD_FIRST, Sketch
from replaystore_plot._survey import Keys
from replaystore_plot._text import in_bytes, share_of_raw


def report_on_checkpoint(
    url: str | os.PathLike[str],
    summary: rs.Summary,
    keys: Keys,
    allow_pickle: bool,
    storage_options: Mapping[str, Any] | None,
) -> Report:
    reader = formats.build("checkpointer", summary.format, rs.Checkpointer)
    with reader.open(formats.Location.of(url, storage_options), summary.version) as saved:
        tables = saved.manifest.tables
    main = tables["main"]
    members = {name: tables[f"main.{number}"] for number, name in enumerate(main.members)}
    overrides = _overrides(main, keys)
    if members:
        overrides["storage"] = {"members": {n: _overrides(t, keys) for n, t in members.items()}}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The saved state of transform")
        buffer = rs.load(
            url,
            version=summary.version,
            allow_pickle=allow_pickle,
            storage_options=storage_options,
            **overrides,
        )
    with buffer:
        owners = buffer.members or {"": buffer}
        sections = [
            _section(name, owners[name], table, keys, summary)
            for name, table in (members or {"": main}).items()
        ]
    stored = f"{in_bytes(summary.size)} stored"
    if any(table.reference for table in tables.values()):
        stored = f"refers to a dataset{f', and has {stored}' if members else ''}"
    elif members and not any(section.sizes.unknown for section in sections):
        stored += share_of_raw(summary.size, sum(section.sizes.total for section in sections))
    facts = [f"{summary.format} checkpoint", f"version {summary.version}", stored]
    title = summary.url if "://" in os.fspath(url) else os.fspath(url)  # With no password in it.
    return Report(title, facts, sections)


def _overrides(table: Any, keys: Keys) -> dict[str, Any]:
    """`ReplayBuffer` arguments that need no code of the user's, and no device."""
    for spec in (*table.hooks, table.packer):
        if spec is not None and not spec.registered:
            raise rs.ConfigError(
                f"The rows were saved through {spec.type}, with code that a checkpoint cannot "
                f"hold. {LOAD_FIRST}"
            )
    overrides: dict[str, Any] = dict.fromkeys(["transform", "collate_fn", "device", "prefetch"])
    overrides["writer"] = "round_robin"
    if table.buffer and not table.buffer.sampler.registered:
        overrides["sampler"] = "uniform"
    if not table.reference and not table.members:
        overrides["storage"] = Sketch(table, keys)
    return overrides


def _section(
    name: str, buffer: rs.ReplayBuffer, table: Any, keys: Keys, summary: rs.Summary
) -> Section:
    sketch = buffer.storage
    if not isinstance(sketch, Sketch):  # A dataset, which is read from its cache.
        return live_section(name, buffer, keys)
    sketch.check_loaded()
    facts = [f"{table.storage.type} storage"]
    if table.buffer:
        sampler = table.buffer.sampler
        facts.append(f"{sampler.type} sampler" + ("" if sampler.registered else " (not loaded)"))
    stored = None if summary.members else ("checkpoint", summary.size)
    with sketch.lock:
        return make_section(name, buffer, sketch.survey, sketch.frames, facts, stored)
