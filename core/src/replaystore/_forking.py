"""Lets objects replace their locks and threads in a forked child."""

import os
import secrets
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def after_fork(self) -> None: ...


#: Unlike a process id, it differs between machines and containers too.
process_token = secrets.token_hex(8)
_watched: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()


def watch_forks(item: ForkAware) -> None:
    _watched.add(item)


def _notify() -> None:
    global process_token
    process_token = secrets.token_hex(8)
    for item in list(_watched):
        item.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notify)
