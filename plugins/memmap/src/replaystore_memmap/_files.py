"""Creates and maps files so that a full disk is an error now, not a bus fault later."""

import errno
import math
import mmap
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import replaystore as rs


def create(path: Path, size: int) -> None:
    """Make a file of zeros with its blocks reserved. It appears whole or not at all."""
    free = shutil.disk_usage(path.parent).free
    if size > free:
        raise OSError(errno.ENOSPC, f"{path} needs {size:,} bytes, and {free:,} are free")
    draft = _draft(path)
    try:
        draft.unlink(missing_ok=True)
        grow(draft, size)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def grow(path: Path, size: int) -> None:
    with path.open("ab") as file:
        if size and hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            for start in range(file.tell(), size, 1 << 20):
                file.write(bytes(min(1 << 20, size - start)))


def replace(path: Path, content: bytes) -> None:
    draft = _draft(path)
    draft.write_bytes(content)
    draft.replace(path)


def _draft(path: Path) -> Path:
    return path.with_name(f"{path.name} (draft)")  # No field's file has a space in its name.


def map_array(
    path: Path,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    scattered: bool = False,
    exact: bool = True,
) -> NDArray[Any]:
    """Map a file of this size, or a longer one unless `exact`, for as long as the array lasts."""
    size = math.prod(shape) * dtype.itemsize
    with open_existing(path) as file:
        found = os.fstat(file.fileno()).st_size
        if found < size or (exact and found > size):
            raise rs.CorruptionError(f"{path} has {found:,} bytes, but should have {size:,}.")
        if not size:
            return np.zeros(shape, dtype)
        mapping = mmap.mmap(file.fileno(), size)
    if scattered:
        mapping.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(mapping, dtype).reshape(shape)


def open_existing(path: Path) -> Any:
    try:
        return path.open("r+b", buffering=0)
    except FileNotFoundError:
        raise rs.CorruptionError(f"{path} is missing from the storage's folder.") from None


def write_at(descriptor: int, content: Any, offset: int) -> int:
    """Write all of `content`, which one system call may not, and return where it ends."""
    done = os.pwrite(descriptor, content, offset)
    while done < len(content):
        done += os.pwrite(descriptor, memoryview(content)[done:], offset + done)
    return offset + done


def exceeds_memory(size: int) -> bool:
    """Whether reading ahead would only push rows that are needed out of the page cache."""
    return size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
