"""Turns whatever goes wrong in reading a file into an error that names the file and the cause."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import replaystore as rs
from replaystore_datasets._urls import without_secrets

_HEAD_BYTES = 256


def refuse_stand_in(head: bytes, name: object) -> None:
    """Recognise, by a file's first bytes, what often arrives in place of data."""
    start = head[:_HEAD_BYTES].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith(b"version https://git-lfs.github.com/spec"):
        raise rs.CorruptionError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if start.startswith((b"<!doctype html", b"<html")):
        raise rs.CorruptionError(f"{name} is an HTML page, not the data. Check its address.")


def check_file(path: os.PathLike[str]) -> None:
    try:
        with open(path, "rb") as file:
            refuse_stand_in(file.read(_HEAD_BYTES), path)
    except FileNotFoundError:
        raise rs.DatasetNotFoundError(f"There is no file {path}.") from None


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Blame any failure of a parser on this file, or on this part of one."""
    try:
        yield
    except rs.ReplayStoreError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error!s:.400}"
        raise rs.CorruptionError(f"Cannot read {without_secrets(str(name))}: {cause}") from error
