"""One call that waits for the supervisor: its arguments, its caller's memory and descriptors, and its answer.

The caller's other threads can change memory and descriptors at any time. So each is read once, and the
supervisor acts on its own copy. `PROCEED` is only for a call that is safe whatever they then hold.
"""

import contextlib
import errno
import fcntl
import os
import re
import struct
from collections.abc import Callable
from functools import cached_property

from sandboxd.backends.linux.syscalls import AT_FDCWD

PROCEED = None
Handler = Callable[["Notice"], int | None]
MAX_PATH = 4096
_RECEIVE, _SEND, _ID_VALID, _ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_NOTICE = struct.Struct("QIIiIQ6Q")
_FLAG_CONTINUE = _FLAG_SETFD = 1
_OWN_PROC = re.compile(rb"^(?:/proc/(?:thread-)?self|/dev(?=/fd/))(?=/)")


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def path_of(handle: int) -> str:
    """A path that leads to just what the handle holds, even if that is a link."""
    return f"/proc/self/fd/{handle}"


def fact(path: str, name: str) -> str:
    """The value on one `name: value` line of a file in /proc, or nothing."""
    with open(path, "rb", buffering=0) as file:
        found = re.search(rf"^{name}:\s*(\S+)".encode(), file.read(8192), re.MULTILINE)
    return found[1].decode() if found else ""


class Notice(contextlib.ExitStack):
    """Making one waits for a call. What is opened for it is closed when it is left."""

    def __init__(self, listener: int) -> None:
        super().__init__()
        self._listener, raw = listener, bytearray(_NOTICE.size)
        fcntl.ioctl(listener, _RECEIVE, raw)
        self._id, self.thread, _, self.number, _, _, *words = _NOTICE.unpack(raw)
        self.words: list[int] = words

    def answer(self, result: int | None = 0, error: int = 0) -> None:
        flags = _FLAG_CONTINUE if result is PROCEED else 0
        fcntl.ioctl(
            self._listener, _SEND, bytearray(struct.pack("QqiI", self._id, result or 0, -error, flags))
        )

    def integer(self, position: int) -> int:
        """An argument that the kernel takes as an int."""
        return (self.words[position] + (1 << 31)) % (1 << 32) - (1 << 31)

    @cached_property
    def process(self) -> int:
        return int(self.fact("status", "Tgid"))

    def fact(self, file: str, name: str) -> str:
        return fact(f"/proc/{self.thread}/{file}", name)

    def read(self, position: int, size: int) -> bytes:
        if len(data := self._read(position, size)) < size:
            raise failure(errno.EFAULT)
        return data

    def text(self, position: int) -> bytes:
        text, end, _ = self._read(position, MAX_PATH).partition(b"\0")
        if not end:
            raise failure(errno.ENAMETOOLONG if len(text) == MAX_PATH else errno.EFAULT)
        return text

    def text_if_readable(self, position: int) -> bytes:
        try:
            return self.text(position)
        except OSError:
            return b""

    def write(self, position: int, data: bytes) -> None:
        os.pwrite(self._memory, data, self.words[position])

    def hold(self, fd: int) -> int:
        self.callback(os.close, fd)
        return fd

    def descriptor(self, fd: int) -> int:
        """A handle on what one of the caller's descriptors holds."""
        try:
            return self.hold(
                os.open(f"/proc/{self.thread}/{'cwd' if fd == AT_FDCWD else f'fd/{fd}'}", os.O_PATH)
            )
        except FileNotFoundError:
            raise failure(errno.EBADF) from None

    def resolve(self, path: bytes, start: int = AT_FDCWD, follow: bool = True) -> int:
        """A handle on what a path means to the caller."""
        folder = None if path.startswith(b"/") else self.descriptor(start)
        path = _OWN_PROC.sub(b"/proc/%d" % self.thread, path)
        return self.hold(os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW), dir_fd=folder))

    def give(self, fd: int, flags: int, replacing: int | None = None) -> int:
        """Put a copy of a descriptor into the caller. Of `flags`, only O_CLOEXEC counts."""
        where = (0, fd, 0) if replacing is None else (_FLAG_SETFD, fd, replacing)
        request = bytearray(struct.pack("QIIII", self._id, *where, flags & os.O_CLOEXEC))
        return int(fcntl.ioctl(self._listener, _ADD_FD, request))

    def _read(self, position: int, size: int) -> bytes:
        memory = self._memory
        try:
            return os.pread(memory, size, self.words[position]) if size else b""
        except (OSError, OverflowError):
            return b""

    @cached_property
    def _memory(self) -> int:
        memory = self.hold(os.open(f"/proc/{self.thread}/mem", os.O_RDWR))
        # The caller still waits, so its number was not yet another's.
        fcntl.ioctl(self._listener, _ID_VALID, bytearray(struct.pack("Q", self._id)))
        return memory
