"""In the container: no file can be made setuid or setgid, since an engine's mounts are the host's own files.

The filter is put together here, because neither the daemon's host nor the image need have libseccomp.
Packages ask for these bits, and dpkg stops when it is refused. So for root, a thread sets the mode without
them. That thread is under the same filter and has no more rights than a command.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import stat
import struct
import threading
from typing import NamedTuple


class _Machine(NamedTuple):
    audit: int
    seccomp: int
    column: int


_MACHINES = {"x86_64": _Machine(0xC000003E, 317, 1), "aarch64": _Machine(0xC00000B7, 277, 2)}
# The position of each call's mode, then its number on each machine that has it.
_CALLS = {
    "chmod": (1, 90, 0),
    "fchmod": (1, 91, 52),
    "fchmodat": (2, 268, 53),
    "fchmodat2": (2, 452, 452),
    "creat": (1, 85, 0),
    "mknod": (1, 133, 0),
    "mknodat": (2, 259, 33),
    "open": (2, 2, 0),
    "openat": (3, 257, 56),
}
CHMODS = [call for call in _CALLS if "chmod" in call]
# io_uring_setup and openat2 keep their modes in memory, where a filter cannot see them.
_UNSEEN = (425, 437)
_BITS, _CREATES, _X32 = stat.S_ISUID | stat.S_ISGID, 0o100 | 0o20000000, 0x40000000

ALLOW, _NOTIFY, _ERRNO, _KILL = 0x7FFF0000, 0x7FC00000, 0x50000, 0x80000000
_LOAD, _IF_EQUAL, _IF_BITS, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_SET_MODE_FILTER, _NEW_LISTENER = 1, 8
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTICE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _PATH_MAX = -100, 0x100, 4096


def forbid(leniently: bool) -> None:
    if not (machine := _MACHINES.get(os.uname().machine)):
        raise OSError(f"containers on {os.uname().machine} are not supported")
    if leniently:
        with contextlib.suppress(OSError):  # gVisor has no listeners
            listener = load(_program(machine, _NOTIFY), _NEW_LISTENER)
            threading.Thread(target=_answer_forever, args=(listener, machine), daemon=True).start()
            return
    load(_program(machine, _ERRNO | errno.EPERM))


def load(program: bytes, flags: int = 0) -> int:
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    number = _MACHINES[os.uname().machine].seccomp
    result: int = ctypes.CDLL(None, use_errno=True).syscall(number, _SET_MODE_FILTER, flags, header)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"seccomp: {os.strerror(ctypes.get_errno())}")
    return result


def _names(machine: _Machine) -> dict[int, str]:
    return {row[machine.column]: call for call, row in _CALLS.items() if row[machine.column]}


def _program(machine: _Machine, on_chmod: int) -> bytes:
    """Each step is an operation, how many steps to skip if its test holds and if not, and a value."""
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 0, 2, machine.audit)]
    steps += [(_LOAD, 0, 0, _NUMBER), (_IF_BITS, 0, 1, _X32), (_RETURN, 0, 0, _KILL)]
    for number in _UNSEEN:
        steps += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _ERRNO | errno.ENOSYS)]
    for number, call in _names(machine).items():
        mode = _ARGUMENTS + 8 * _CALLS[call][0]
        # An open's mode counts only if the flags before it say to create.
        body = [(_LOAD, 0, 0, mode - 8), (_IF_BITS, 0, 3, _CREATES)] if "open" in call else []
        body += [(_LOAD, 0, 0, mode), (_IF_BITS, 0, 1, _BITS)]
        body += [
            (_RETURN, 0, 0, on_chmod if call in CHMODS else _ERRNO | errno.EPERM),
            (_RETURN, 0, 0, ALLOW),
        ]
        steps += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (_RETURN, 0, 0, ALLOW)])


def _answer_forever(listener: int, machine: _Machine) -> None:
    names = _names(machine)
    while True:
        with contextlib.suppress(OSError):  # the caller was interrupted or killed
            notice = bytearray(_NOTICE.size)
            fcntl.ioctl(listener, _RECEIVE, notice)
            ticket, pid, _, number, _, _, *arguments = _NOTICE.unpack(notice)
            try:
                _chmod_plainly(f"/proc/{pid}", names[number], arguments)
                code = 0
            except (OSError, OverflowError) as error:
                code = getattr(error, "errno", errno.EFAULT)
            fcntl.ioctl(listener, _SEND, _ANSWER.pack(ticket, 0, -code, 0))


def _chmod_plainly(process: str, call: str, arguments: list[int]) -> None:
    """The /proc files of a command that is no longer root are closed, so it is refused."""
    fd = _AT_FDCWD if call == "chmod" else ctypes.c_int(arguments[0]).value
    path = f"{process}/cwd" if fd == _AT_FDCWD else f"{process}/fd/{fd}"
    if call != "fchmod":
        with open(f"{process}/mem", "rb", buffering=0) as memory:
            text = os.pread(memory.fileno(), _PATH_MAX, arguments[_CALLS[call][0] - 1])
        if name := os.fsdecode(text.partition(b"\0")[0]):
            path = os.path.join(path, name.replace("/proc/self/", f"{process}/", 1))
            if call == "fchmodat2" and arguments[3] & _AT_SYMLINK_NOFOLLOW and os.path.islink(path):
                raise OSError(errno.EOPNOTSUPP, "a link has no mode")
    os.chmod(path, arguments[_CALLS[call][0]] & 0o7777 & ~_BITS)
