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
from collections.abc import Callable

# The pause between two passes: at least a second, and so many times as long as a pass took.
_REST = 30
# A file's times come from a clock that lags by up to a tick.
_TICK = 0.05


class Owners:
    def __init__(self, shared: list[str], private: list[str]) -> None:
        self._owners = {folder: os.stat(folder) for folder in shared + private}
        self._since = time.time() - _TICK
        if theirs := [folder for folder in shared if self._owners[folder].st_uid != 0]:
            threading.Thread(target=self._keep_up, args=(theirs,), daemon=True).start()

    def finish(self) -> None:
        """Also what other users made: a daemon that is not root could not remove it."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while os.wait():
                pass
        for folder, owner in self._owners.items():
            self._hand_over(folder, owner.st_uid.__ne__)

    def _keep_up(self, folders: list[str]) -> None:
        while True:
            started = time.monotonic()
            for folder in folders:
                self._hand_over(folder, lambda uid: uid == 0)
            time.sleep(max(1, (time.monotonic() - started) * _REST))

    def _hand_over(self, top: str, chosen: Callable[[int], bool]) -> None:
        """A command may swap a folder for a link meanwhile, but it could change any owner by itself too."""
        owner, pending = self._owners[top], [top]
        while pending:
            with contextlib.suppress(OSError):  # it has gone, or is guarded
                status = os.lstat(path := pending.pop())
                if stat.S_ISDIR(status.st_mode):
                    pending += (f"{path}/{name}" for name in os.listdir(path))
                if chosen(status.st_uid) and status.st_ctime >= self._since:
                    os.lchown(path, owner.st_uid, owner.st_gid)
