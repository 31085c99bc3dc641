"""Opening regular files, and writing them whole or not at all."""

import contextlib
import errno
import os
import stat

from sandboxd.errors import NotRegularFile

# O_NONBLOCK keeps a FIFO from holding the guest in open().
_CAREFUL = os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW | os.O_CLOEXEC


def open_regular(path: str, flags: int = os.O_RDONLY) -> tuple[int, os.stat_result]:
    fd = os.open(path, flags | _CAREFUL)
    status = os.fstat(fd)
    if stat.S_ISREG(status.st_mode):
        return fd, status
    os.close(fd)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    raise NotRegularFile(f"{path!r} is a FIFO, socket or device; only a command can use it", errno="EINVAL")


def make_parents(path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)


class Draft:
    """New content for a file, which no one sees before `commit`. Always `close` it."""

    def __init__(self, path: str, mode: int | None = None, append: bool = False) -> None:
        self._path, self._name, self._undo_to = path, "", -1
        self.size = 0
        try:
            # Opening it for writing lets the kernel say whether its mode allows that.
            fd, old = open_regular(path, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:
            self._fd = self._create()
        except OSError as error:
            if error.errno != errno.ETXTBSY:  # a running program can be replaced, though not opened
                raise
            self._fd, mode = self._create(), os.stat(path).st_mode if mode is None else mode
        else:
            if append:
                self._fd, self._undo_to = fd, old.st_size
            else:
                os.close(fd)
                self._fd, mode = self._create(), old.st_mode if mode is None else mode
        self._mode = mode

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(self._fd, view) :]
        self.size += len(data)

    def commit(self) -> None:
        if self._mode is not None and self._mode & 0o777 != os.fstat(self._fd).st_mode & 0o777:
            os.fchmod(self._fd, self._mode & 0o777)
        if self._undo_to < 0:
            if not self._name:
                self._name = self._spare_name()
                # Any src_dir_fd makes Python call linkat, which can follow the link in /proc.
                os.link(f"/proc/self/fd/{self._fd}", self._name, src_dir_fd=self._fd)
            os.rename(self._name, self._path)
        self._name, self._undo_to = "", -1

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._undo_to >= 0 and self.size:
                os.ftruncate(self._fd, self._undo_to)
            if self._name:
                os.unlink(self._name)
        os.close(self._fd)

    def _create(self) -> int:
        try:
            return self._open_new()
        except FileNotFoundError:
            make_parents(self._path)
            return self._open_new()

    def _open_new(self) -> int:
        if hasattr(os, "O_TMPFILE"):  # it has no name, so not even a kill leaves a part behind
            try:
                return os.open(os.path.dirname(self._path), os.O_TMPFILE | os.O_WRONLY | os.O_CLOEXEC, 0o666)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EISDIR):
                    raise
        self._name = self._spare_name()
        return os.open(self._name, os.O_WRONLY | os.O_CREAT | os.O_EXCL | _CAREFUL, 0o666)

    def _spare_name(self) -> str:
        return f"{os.path.dirname(self._path)}/.sandboxd-{os.urandom(8).hex()}"
