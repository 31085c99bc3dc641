"""Moving a sandbox's change out of the way, by descriptors: no path is ever followed through a link."""

import contextlib
import itertools
import os
import stat
import time
from typing import Any

_MARK = ".sandboxd-set-aside-"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC


def status_of(name: str, folder: int | None = None) -> os.stat_result | None:
    try:
        return os.lstat(name, dir_fd=folder)
    except (FileNotFoundError, NotADirectoryError):
        return None


def open_folder(name: str, above: int | None = None) -> int:
    """Open a folder to change what is in it, though a command may have closed it by its mode."""
    status = os.lstat(name, dir_fd=above)
    if stat.S_ISDIR(status.st_mode) and ~status.st_mode & stat.S_IRWXU:
        with contextlib.suppress(ValueError, NotImplementedError):  # it has just become a link
            os.chmod(name, stat.S_IMODE(status.st_mode) | stat.S_IRWXU, dir_fd=above, follow_symlinks=False)
    return os.open(name, _FOLDER, dir_fd=above)


def make_folder(name: str, above: int) -> int:
    """A new folder with the owner of the one above, opened."""
    os.mkdir(name, 0o755, dir_fd=above)
    folder, owner = open_folder(name, above), os.fstat(above)
    with contextlib.suppress(PermissionError):
        os.fchown(folder, owner.st_uid, owner.st_gid)
    return folder


class Way(contextlib.ExitStack):
    """The way from a granted folder down to a guarded path, and a note of what was moved on it."""

    def __init__(self, path: str, roots: list[str]) -> None:
        super().__init__()
        self.path, self.name = path, os.path.basename(path)
        self.suffix = f"{_MARK}{time.time_ns():x}"
        self.moved_to: str | None = None
        self._root, self._serial = root_of(path, roots), itertools.count(1)
        self._beside, self._box = -1, -1

    def hold(self, fd: int) -> int:
        self.callback(os.close, fd)
        return fd

    def descend(self, rebuild: bool) -> int | None:
        """The folder that holds the path. A link or a file in the way is set aside."""
        here, folder = self._root, self.hold(open_folder(self._root))
        for name in self.path[len(here) + 1 :].split("/")[:-1]:
            here, status = f"{here}/{name}", status_of(name, folder)
            if status and stat.S_ISDIR(status.st_mode):
                folder = self.hold(open_folder(name, folder))
                continue
            if status:
                self.rename(folder, here)
            if not rebuild:
                return None
            folder = self.hold(make_folder(name, folder))
        self._beside = folder
        return folder

    def stow(self, folder: int, path: str) -> None:
        """Move something out of the guarded tree, where a tool could use it under any name."""
        if path == self.path:
            return self.rename(folder, path)
        if self._box < 0:
            self._box = self.hold(make_folder(f"{self.name}{self.suffix}.d", self._beside))
            self.moved_to = f"{self.path}{self.suffix}.d"
        name = os.path.basename(path)
        with contextlib.suppress(OSError):  # a folder moves only if it can be written
            os.close(open_folder(name, folder))
        flat = os.fsdecode(os.fsencode(path[len(self.path) + 1 :]).replace(b"/", b"%")[-200:])
        os.rename(name, f"{next(self._serial)}-{flat}", src_dir_fd=folder, dst_dir_fd=self._box)

    def rename(self, folder: int, path: str) -> None:
        name = os.path.basename(path)
        os.rename(name, name + self.suffix, src_dir_fd=folder, dst_dir_fd=folder)
        self.moved_to = path + self.suffix

    def report(self, *more: str) -> dict[str, Any]:
        done = [f"the change was set aside as {self.moved_to}"] * bool(self.moved_to) + [*more]
        message = f"{self.path} is protected, so {', and '.join(done)}"
        return {"kind": "file", "path": self.path, "setAsideAs": self.moved_to, "message": message}


def root_of(path: str, roots: list[str]) -> str:
    return max((root for root in roots if path.startswith(f"{root}/")), key=len)


def set_aside(path: str, roots: list[str]) -> dict[str, Any] | None:
    """Rename the path, or the first link on the way to it."""
    with Way(path, roots) as way, contextlib.suppress(FileNotFoundError):
        if (folder := way.descend(rebuild=False)) is not None:
            way.rename(folder, path)
    return way.report() if way.moved_to else None


def set_aside_new(folder: str, names: set[str], top: str, roots: list[str]) -> dict[str, Any] | None:
    """Move all but these names from a folder to beside `top`, which is that folder or one above it."""
    with Way(top, roots) as way, Way(f"{folder}/", roots) as inner, contextlib.suppress(FileNotFoundError):
        if way.descend(rebuild=False) is not None and (opened := inner.descend(rebuild=False)) is not None:
            for name in set(os.listdir(opened)) - names:
                way.stow(opened, f"{folder}/{name}")
        way.moved_to = way.moved_to or inner.moved_to
    return way.report() if way.moved_to else None
