"""Writes the report's file, whole or not at all."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import replaystore as rs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def checked_output(output: str | os.PathLike[str]) -> Path:
    """Refuse now what would otherwise fail after the source had been read."""
    if not isinstance(output, str | os.PathLike) or "://" in os.fspath(output):
        raise rs.ConfigError("The output must be the path of a local file.")
    path = Path(os.path.expanduser(output))
    if path.suffix.lower() not in _SUFFIXES:
        raise rs.ConfigError(f"The output {str(path)!r} must end in one of {', '.join(_SUFFIXES)}.")
    with _draft_of(path) as (draft, target):
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            raise OSError("it is not a writable file")
        draft.touch()
    return path


def write_figure(figure: Figure, path: Path) -> None:
    with _draft_of(path) as (draft, target):
        figure.savefig(draft, format=path.suffix[1:].lower())
        draft.replace(target)


@contextmanager
def _draft_of(path: Path) -> Iterator[tuple[Path, Path]]:
    """A temporary name beside the file that the path leads to, and that file."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".report-{secrets.token_hex(8)}"
    try:
        yield draft, target
    except OSError as error:
        raise rs.StorageError(f"Cannot write {str(path)!r}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
