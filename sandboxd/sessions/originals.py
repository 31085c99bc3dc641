"""A guarded file or tree as the host left it, kept in memory for a backend that cannot make it read-only."""

import contextlib
import itertools
import os
import site
import stat
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from sandboxd import data
from sandboxd.errors import Unenforceable
from sandboxd.paths import within
from sandboxd.sessions.aside import Way, make_folder, open_folder, root_of, status_of
from sandboxd.sessions.tripwire import Tripwire

MAX_BYTES, MAX_FILES = 64 << 20, 20_000
_MAX_PLANTED = 1000  # names in one folder; with more, the whole folder is set aside
_FEW = 64  # entries that are quicker to look at than to watch
# A file's times have the grain of the kernel's tick, so a second change this soon may leave them as they are.
_TICK_NS = 20_000_000
_CACHE = "__pycache__"
_CAREFUL = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC
# A file's bytes, a link's target or a folder's names. None if it was not kept.
Content = bytes | str | set[str] | None


@dataclass(slots=True)
class _Entry:
    status: os.stat_result
    content: Content
    vouched: tuple[int, int, int] | None = None  # a signature under which the content was seen to be right


@dataclass
class _Repair:
    way: Way
    restored: bool = False
    lost: list[str] = field(default_factory=list)


class Original:
    _intact: bool

    def __init__(self, path: str, roots: list[str]) -> None:
        if path in roots:
            raise Unenforceable(f'{path} cannot be both writable and protected; use workspace = "read"')
        self.path, self._roots = path, roots
        root = root_of(path, roots)
        self._above = [path[:at] for at in range(len(root) + 1, len(path)) if path[at] == "/"]
        # Python's own folders may be far too large. What is not kept of them can still be set aside.
        self._partly = within(path, *map(os.path.realpath, (sys.prefix, sys.base_prefix, site.getuserbase())))
        self._entries: dict[str, _Entry] = {}
        self._list()
        self._watch()
        self._keep()
        self.changed()  # for what changed before it was watched

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tripwire": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watch()

    def changed(self) -> bool:
        if any(map(os.path.islink, self._above)):
            return True
        if self._tripwire and self._intact and not self._tripwire.tripped():
            top = self._entries[self.path]
            with contextlib.suppress(OSError):  # a folder above may have been swapped
                if os.lstat(self.path).st_ino == top.status.st_ino:
                    return False
        self._intact = all(self._is_right(path, path) for path in self._entries)
        return not self._intact

    def restore(self) -> dict[str, Any] | None:
        """Set aside whatever differs, and put the original back."""
        self._intact = False
        with Way(self.path, self._roots) as way:
            folder = way.descend(rebuild=True)
            assert folder is not None
            repair = _Repair(way)
            self._mend(folder, self.path, repair)
        outcome = ["the original was restored"] * repair.restored
        if repair.lost:
            outcome = [
                f"{len(repair.lost)} files, such as {repair.lost[0]}, could not be restored; reinstall them"
            ]
        return way.report(*outcome) if outcome or way.moved_to else None

    def _watch(self) -> None:
        self._tripwire = Tripwire(self._entries) if len(self._entries) > _FEW else None
        self._intact = False

    def _list(self) -> None:
        waiting = [self.path]
        while waiting:
            path = waiting.pop()
            with contextlib.suppress(FileNotFoundError, PermissionError):
                self._entries[path] = entry = _Entry(os.lstat(path), None)
                if stat.S_ISDIR(entry.status.st_mode):
                    entry.content = names = set(os.listdir(path))
                    waiting += (f"{path}/{name}" for name in names)
            if len(self._entries) > MAX_FILES and not self._partly:
                raise self._too_large()

    def _keep(self) -> None:
        room = MAX_BYTES
        for path in sorted(self._entries, key=lambda path: not path.startswith(data.PACKAGE)):
            entry = self._entries[path]
            if entry.status.st_size > room and not self._partly:
                raise self._too_large()
            if entry.content is None and entry.status.st_size <= room and f"/{_CACHE}/" not in path:
                with contextlib.suppress(OSError):
                    entry.content = _content(path, None, entry.status, 0)
                    room -= entry.status.st_size
            if entry.content is None or _has_settled(entry.status):
                entry.vouched = _signature(entry.status)

    def _too_large(self) -> Unenforceable:
        return Unenforceable(
            f"{self.path} is too large to protect without mounts (at most {MAX_FILES} files and "
            f"{MAX_BYTES >> 20} MiB); protect less, or use the linux or container backend"
        )

    def _is_right(self, path: str, name: str, folder: int | None = None) -> bool:
        entry = self._entries[path]
        try:
            if _signature(status := os.lstat(name, dir_fd=folder)) == entry.vouched:
                return True
            if entry.content is None or status.st_mode != entry.status.st_mode:
                return False
            if stat.S_ISREG(status.st_mode) and status.st_size != entry.status.st_size:
                return False
            if self._tripwire:  # it may be another inode by now
                self._tripwire.add(path)
            if _content(name, folder, status, len(entry.content) + 1) != entry.content:
                return False
        except OSError:
            return False
        entry.status, entry.vouched = status, _signature(status) if _has_settled(status) else None
        return True

    def _mend(self, folder: int, path: str, repair: _Repair) -> None:
        name, entry = os.path.basename(path), self._entries.get(path)
        status = status_of(name, folder)
        is_folder = bool(status and stat.S_ISDIR(status.st_mode))
        if status and is_folder and name == _CACHE and not entry:  # the host's Python makes these too
            self._entries[path] = entry = _Entry(status, set())
            self._names_beside(path).add(name)
        if entry and isinstance(entry.content, set):
            return self._mend_folder(folder, path, repair, is_folder)
        if entry and self._is_right(path, name, folder):
            return None
        is_cache = path.endswith(f"/{_CACHE}/{name}") and name.endswith(".pyc") and not is_folder
        if status:
            os.unlink(name, dir_fd=folder) if is_cache else repair.way.stow(folder, path)
        if entry and entry.content is not None:
            _put_back(name, folder, entry)
            repair.restored = True
        elif entry and path != self.path:
            del self._entries[path]
            self._names_beside(path).discard(name)
            repair.lost += [path] * (not is_cache)
        return None

    def _mend_folder(self, above: int, path: str, repair: _Repair, exists: bool) -> None:
        name, entry = os.path.basename(path), self._entries[path]
        assert isinstance(entry.content, set)
        most = len(entry.content) + _MAX_PLANTED
        with contextlib.ExitStack() as stack:
            if exists:
                repair.restored |= os.lstat(name, dir_fd=above).st_mode != entry.status.st_mode
                stack.callback(os.close, folder := open_folder(name, above))
            if not exists or len(names := _names(folder, most)) == most:
                if status_of(name, above):
                    repair.way.stow(above, path)
                stack.callback(os.close, folder := make_folder(name, above))
                names, repair.restored = set(), True
            for child in sorted(names | entry.content):
                with contextlib.suppress(
                    FileNotFoundError
                ):  # a command is still at work; the next look tells
                    self._mend(folder, f"{path}/{child}", repair)
            if os.fstat(folder).st_mode != entry.status.st_mode:
                os.fchmod(folder, stat.S_IMODE(entry.status.st_mode))

    def _names_beside(self, path: str) -> set[str]:
        names = self._entries[os.path.dirname(path)].content
        assert isinstance(names, set)
        return names


def _signature(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_ctime_ns, status.st_size


def _has_settled(status: os.stat_result) -> bool:
    return time.time_ns() - status.st_ctime_ns > _TICK_NS


def _names(folder: int, most: int) -> set[str]:
    with os.scandir(folder) as entries:
        return {entry.name for entry in itertools.islice(entries, most)}


def _content(name: str, folder: int | None, status: os.stat_result, most_names: int) -> Content:
    if stat.S_ISLNK(status.st_mode):
        return os.readlink(name, dir_fd=folder)
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return None
    fd = os.open(name, os.O_RDONLY | _CAREFUL, dir_fd=folder)
    try:
        return _names(fd, most_names) if stat.S_ISDIR(status.st_mode) else os.read(fd, status.st_size + 1)
    finally:
        os.close(fd)


def _put_back(name: str, folder: int, entry: _Entry) -> None:
    status, draft = entry.status, f".sandboxd-{os.urandom(8).hex()}"
    if isinstance(entry.content, bytes):
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _CAREFUL, 0o600, dir_fd=folder)
        with open(fd, "wb") as file:
            file.write(entry.content)
            file.flush()
            with contextlib.suppress(PermissionError):
                os.fchown(fd, status.st_uid, status.st_gid)
            os.fchmod(fd, status.st_mode & 0o777)
            os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
            entry.status = os.fstat(fd)
    else:
        os.symlink(str(entry.content), draft, dir_fd=folder)
    os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
