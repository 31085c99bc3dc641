"""In the container: what root makes in a host's folder is handed to that folder's owner.

An engine offers no ID-mapped mount, so this happens afterwards: again and again while the guest lives,
off the path of any call, and once more when it ends.
"""

import contextlib
import os
import signal
import stat
import threading
import time
from collections.abc import Callable, Container

from sandboxd.backends.container.mounted import mounted

# The pause between two passes: at least a second, and so many times as long as a pass took.
_REST = 30
# A file's times come from a clock that lags by up to a tick.
_TICK = 0.05


class Owners:
    """Others use the `shared` folders while the guest lives. `ours` are those that sandboxd made."""

    def __init__(self, shared: list[str], ours: list[str]) -> None:
        self._ours, self._since = ours, time.time() - _TICK
        self._owners = {folder: os.stat(folder) for folder in shared + ours}
        self._shared = [folder for folder in shared if self._owners[folder].st_uid != 0]
        if self._shared:
            threading.Thread(target=self._keep_up, daemon=True).start()

    def finish(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while os.wait():
                pass
        self._pass()
        # Whoever made it, or only root could remove it. But a user's folder may be mounted beneath /tmp.
        for folder in self._ours:
            self._hand_over(folder, lambda status: True, apart=mounted())

    def _keep_up(self) -> None:
        while True:
            started = time.monotonic()
            self._pass()
            time.sleep(max(1, (time.monotonic() - started) * _REST))

    def _pass(self) -> None:
        for folder in self._shared:
            self._hand_over(folder, self._is_roots_work, apart=self._owners)

    def _is_roots_work(self, status: os.stat_result) -> bool:
        return status.st_uid == 0 and status.st_ctime >= self._since

    def _hand_over(self, top: str, chosen: Callable[[os.stat_result], bool], apart: Container[str]) -> None:
        """A command may swap a folder for a link meanwhile, but it could change any owner by itself too."""
        owner, pending = self._owners[top], [top]
        while pending:
            with contextlib.suppress(OSError):  # it has gone, or is guarded
                status = os.lstat(path := pending.pop())
                if stat.S_ISDIR(status.st_mode):
                    paths = (f"{path}/{name}" for name in os.listdir(path))
                    pending += (path for path in paths if path not in apart)
                if status.st_uid != owner.st_uid and chosen(status):
                    os.lchown(path, owner.st_uid, owner.st_gid)
