"""Looking after guarded paths from outside the sandbox, where no command can stop the check.

A mount guards only what existed when it was made, and is lost when the host replaces the file. So each
guarded path is looked at before an operation and after a command. What the host changed is guarded anew.
What a sandbox may have made is set aside, never deleted. No path is ever followed through a link.
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable
from typing import Any

from sandboxd.backends.base import Guard
from sandboxd.sessions.grants import Watch

Signature = tuple[int, int, int] | None
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC


def signature(path: str) -> Signature:
    """The inode alone will not do: file systems reuse its number at once."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


class Warden:
    """The state of the watched paths at one moment, which was the host's doing."""

    def __init__(self, watch: Watch, roots: list[str], covered: bool) -> None:
        self.watch, self._roots, self._covered = watch, roots, covered
        paths = [guard.path for guard in watch.guards] + watch.sealed + watch.landmarks
        self._seen = {path: signature(path) for path in paths}
        self._names = {folder: _names_in(folder) for folder in watch.sealed}

    def keep_only(self, visible: Callable[[Guard], bool]) -> None:
        """Stop watching the guards that turned out to lie nowhere in the sandbox."""
        kept = [guard for guard in self.watch.guards if visible(guard)]
        for path in {guard.path for guard in self.watch.guards} - {guard.path for guard in kept}:
            del self._seen[path]
        self.watch.guards = kept

    def changed(self) -> list[str]:
        return [path for path, seen in self._seen.items() if signature(path) != seen]

    def undo(self, changed: list[str]) -> list[dict[str, Any]]:
        """Set aside what a sandbox may have done, and report it. What `changed` then finds is the host's."""
        planted = []
        protected = {guard.path for guard in self.watch.guards if not guard.hidden}
        for path in changed:
            if path in self._names:
                planted += [f"{path}/{name}" for name in _names_in(path) - self._names[path]]
            elif path in protected and self._seen[path] is None:
                planted.append(path)
        reports = [report for path in planted if (report := self._set_aside(path))]
        for path in {*self.watch.sealed, *self.watch.landmarks} & {*changed}:
            self._seen[path] = signature(path)
        return reports

    def _set_aside(self, path: str) -> dict[str, Any] | None:
        """Rename the path, or the first link on the way to it."""
        moved = max((root for root in self._roots if path.startswith(f"{root}/")), key=len)
        names = path[len(moved) + 1 :].split("/")
        with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
            folder = os.open(moved, _FOLDER)
            stack.callback(os.close, folder)
            for name in names:
                moved += f"/{name}"
                if moved == path or not stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                    break
                folder = os.open(name, _FOLDER, dir_fd=folder)
                stack.callback(os.close, folder)
            suffix = f".sandboxd-set-aside-{time.time_ns():x}"
            os.fchmod(folder, stat.S_IMODE(os.fstat(folder).st_mode) | stat.S_IRWXU)
            os.rename(name, name + suffix, src_dir_fd=folder, dst_dir_fd=folder)
            message = f"{path} is protected, so the change was set aside as {moved}{suffix}"
            return {"kind": "file", "path": path, "setAsideAs": moved + suffix, "message": message}
        return None


def _names_in(folder: str) -> set[str]:
    try:
        return {name for name in os.listdir(folder) if ".sandboxd-set-aside-" not in name}
    except OSError:
        return set()
