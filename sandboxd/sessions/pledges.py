"""A copy on disk of each warden of a host folder, for the other processes that work on that folder.

While a sandbox is at work, a guarded path may hold its change. Another run that starts then must not take
that for the original, and nor must the next run, if this one is killed. A pledge is a file whose first byte
says whether its sandbox is at work, and whose lock says whether its process lives. No sandbox can reach it.
"""

import contextlib
import fcntl
import glob
import hashlib
import logging
import os
import pickle
from collections.abc import Callable
from typing import BinaryIO

from sandboxd.errors import Unenforceable
from sandboxd.sessions.warden import Warden
from sandboxd.version import __version__

_TRIES = 3
_FS_IOC_GETVERSION = 0x80087601
log = logging.getLogger("sandboxd")


class Pledge:
    def __init__(self, path: str, warden: Warden, at_work: bool) -> None:
        self._path = path
        with open(f"{path}.new", "xb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(bytes([at_work]))
            pickle.dump(warden, file)
            file.flush()
            os.rename(file.name, path)
            self._fd = os.dup(file.fileno())

    def set_at_work(self, at_work: bool) -> None:
        os.pwrite(self._fd, bytes([at_work]), 0)

    def close(self, settled: bool = True) -> None:
        """One that is not settled is left for the next run."""
        if settled:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)
        os.close(self._fd)


class Pledges:
    def __init__(self, folder: str, workspace: str) -> None:
        os.makedirs(folder, 0o700, exist_ok=True)
        if (status := os.stat(folder)).st_uid != os.geteuid() or status.st_mode & 0o022:
            raise Unenforceable(f"another user can write to {folder}; remove it, or set XDG_CACHE_HOME")
        # By version too, since what is pickled is only known to suit the code that wrote it.
        self._stem = f"{folder}/{hashlib.sha256(os.fsencode(workspace)).hexdigest()[:24]}-{__version__}-"
        self._own = f"{self._stem}{_identity(workspace)}-"

    def make(self, warden: Warden, at_work: bool) -> Pledge:
        return Pledge(f"{self._own}{os.urandom(8).hex()}.pledge", warden, at_work)

    def survey(self, look: Callable[[list[Warden]], Warden]) -> Warden:
        """Make a warden from the wardens at work. One may begin or end meanwhile, and then it looks again."""
        at_work = self._at_work()
        for _ in range(_TRIES):
            warden = look(list(at_work.values()))
            if at_work or not ((at_work := self._at_work()) or warden.changed()):
                break
        return warden

    def _at_work(self) -> dict[str, Warden]:
        """The wardens whose sandbox is at work. Those of a dead process have their last look now."""
        found = {}
        for path in glob.glob(f"{glob.escape(self._stem)}*.pledge"):
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                counts = path.startswith(self._own)  # else it is for a folder that was here before
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    if counts and file.read(1) == b"\1":
                        found[path] = pickle.load(file)
                    continue
                if counts and file.read(1) == b"\1":
                    _settle(file)
                os.unlink(path)
        return found


def _identity(folder: str) -> str:
    """File systems reuse an inode's number at once, but not its generation, where they tell that."""
    fd, generation = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_CLOEXEC), bytearray(8)
    try:
        with contextlib.suppress(OSError):
            fcntl.ioctl(fd, _FS_IOC_GETVERSION, generation)
        return f"{os.fstat(fd).st_ino:x}.{generation.hex()}"
    finally:
        os.close(fd)


def _settle(file: BinaryIO) -> None:
    try:
        warden: Warden = pickle.load(file)
        reports = warden.undo(warden.changed())
    except Exception as error:  # a power cut can spoil the file, and then pickle may raise anything
        raise Unenforceable(
            f"an earlier run was killed during a command, and its changes cannot be undone ({error}); "
            f"check git's config and hooks in the workspace, then remove {file.name}"
        ) from None
    for report in reports:
        log.warning("an earlier run was killed during a command: %a", report["message"])
