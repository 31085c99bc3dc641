"""The guest's event loop: descriptors and timers.

asyncio would do, but every idle guest would hold it in memory, and every command wait on its scheduling.
"""

import math
import selectors
import sys
import time
from collections.abc import Callable

Callback = Callable[[], None]
READ, WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE

# Unlike epoll, both take regular files and cost no system call per descriptor. macOS cannot poll a terminal.
_selector = selectors.PollSelector() if sys.platform == "linux" else selectors.SelectSelector()
_watchers: dict[int, Callback] = {}
_timers: dict[Callback, float] = {}
_next_due = math.inf


def watch(fd: int, events: int, callback: Callback) -> None:
    if fd not in _watchers:
        _selector.register(fd, events)
    _watchers[fd] = callback


def unwatch(fd: int) -> None:
    if _watchers.pop(fd, None):
        _selector.unregister(fd)


def after(seconds: float, callback: Callback) -> None:
    global _next_due
    _timers[callback] = due = time.monotonic() + seconds
    _next_due = min(_next_due, due)


def cancel(callback: Callback) -> None:
    _timers.pop(callback, None)


def run_once() -> None:
    global _next_due
    # poll takes a 32-bit count of milliseconds.
    wait = min(_next_due - time.monotonic(), 86_400) if _timers else None
    for key, _ in _selector.select(wait):
        if callback := _watchers.get(key.fd):
            callback()
    if (now := time.monotonic()) >= _next_due:
        for callback in [callback for callback, due in _timers.items() if due <= now]:
            if _timers.pop(callback, None):
                callback()
        _next_due = min(_timers.values(), default=math.inf)
