"""Learning with one system call whether any file of a large tree was touched, through inotify."""

import contextlib
import ctypes
import os
import sys
import weakref
from collections.abc import Iterable

# Content, attributes, a close after writing (all that a mapping shows), and names that come or go.
_CHANGES, _DONT_FOLLOW = 0xFCE, 0x2000000


class Tripwire:
    """Without inotify, or once its watches are used up, it always says that something was touched."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._libc = ctypes.CDLL(None)
        self._fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
        self._close = weakref.finalize(self, os.close, self._fd) if self._fd >= 0 else None
        for path in paths:
            self.add(path)

    def add(self, path: str) -> None:
        """Each file needs its own watch: its folder hears nothing of a write through a hard link."""
        if (
            self._close
            and self._libc.inotify_add_watch(self._fd, os.fsencode(path), _CHANGES | _DONT_FOLLOW) < 0
        ):
            self._close()
            self._close = None

    def tripped(self) -> bool:
        """Since this was last asked."""
        if not self._close:
            return True
        with contextlib.suppress(BlockingIOError):
            return bool(os.read(self._fd, 1 << 20))  # room for a full queue
        return False
