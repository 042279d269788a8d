"""Makes a fork wait for writes in other threads, and gives the child locks of its own."""

import os
import secrets
import threading
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

Item = TypeVar("Item")

#: Unlike a process id, it differs between machines and containers too.
process_token = secrets.token_hex(8)
_watched: WeakKeyDictionary[Any, Callable[[Any], None]] = WeakKeyDictionary()
_watching = threading.RLock()
_held: list[Any] = []


def watch_forks(item: Item, after_fork: Callable[[Item], None]) -> None:
    """Call `after_fork` in each child. The item's `thread_lock`, if any, is held over the fork."""
    with _watching:
        _watched[item] = after_fork


def _before() -> None:
    # Other threads take these locks in any order, so get all of them or back off.
    while True:
        _watching.acquire()
        _held.append(_watching)
        for lock in [getattr(item, "thread_lock", None) for item in _watched]:
            if lock is not None:
                if not lock.acquire(timeout=0.01):
                    break
                _held.append(lock)
        else:
            return
        _release()
        with lock:
            pass


def _release() -> None:
    locks, _held[:] = _held[::-1], []
    for lock in locks:
        lock.release()


def _in_child() -> None:
    global process_token
    process_token = secrets.token_hex(8)
    _release()
    for item, after_fork in list(_watched.items()):
        after_fork(item)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_in_child)
