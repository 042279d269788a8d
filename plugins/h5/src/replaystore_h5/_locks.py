"""Claims local files: against other processes, and against a disk that fills up."""

import gc
import os
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import replaystore as rs

if sys.platform != "win32":
    import fcntl

_BLOCK_BYTES = 1 << 20


def require_posix() -> None:
    if sys.platform == "win32":
        raise rs.ConfigError(
            "The 'h5' storage, and saving as 'h5', need the file locks of Linux or macOS. On "
            "Windows, h5 checkpoints can only be read."
        )


def lock(path: Path, flags: int = 0, mode: int = 0o666) -> int | None:
    """Open a file and take its lock, which dies with the process. None if someone has it."""
    while True:
        with ExitStack() as stack:
            descriptor = os.open(path, os.O_RDWR | flags, mode)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            with suppress(FileNotFoundError):  # The last holder may have renamed or removed it.
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    stack.pop_all()
                    return descriptor


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough while a forked child lives.
    os.close(descriptor)


def claim(path: Path | None, may_create: bool) -> int:
    """Open and lock a storage's file. Without a path it has no name, so nothing is left over."""
    require_posix()
    if path is None:
        with tempfile.TemporaryFile(prefix="replaystore-") as file:
            return os.dup(file.fileno())
    if not path.is_file() and (path.exists() or not may_create):
        raise rs.ConfigError(f"There is no storage at {path}: give a capacity and a free path.")
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = lock(path, os.O_CREAT)
    if descriptor is None:
        gc.collect()  # A storage that was dropped but not closed lets go of the file here.
        descriptor = lock(path, os.O_CREAT)
    if descriptor is None:
        raise rs.StorageError(
            f"{path} is open in another storage or program; close that first. The 'memmap' "
            "storage is shared between processes."
        )
    return descriptor


def reserve(descriptor: int, size: int) -> None:
    """Claim the blocks now, because a mapped write to a full disk kills the process."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
        return
    for start in range(0, size, _BLOCK_BYTES):
        os.pwrite(descriptor, os.pread(descriptor, _BLOCK_BYTES, start), start)
