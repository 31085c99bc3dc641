"""A guest's parent. It answers the sandbox's supervised calls, and in the end kills all that is left.

It has the guest's ids and no capability. Its own Landlock domain holds the guest's, so it can look into the
sandbox, and the sandbox cannot look into it.
"""

import contextlib
import errno
import fcntl
import os
import select
import signal
import socket
import threading
from collections import deque

from sandboxd.backends.landlock import devices, metadata
from sandboxd.backends.landlock.local import Local
from sandboxd.backends.landlock.loopback import Loopback
from sandboxd.backends.landlock.notices import Handler, Notice
from sandboxd.backends.landlock.processes import Family
from sandboxd.backends.landlock.sockets import Sockets
from sandboxd.backends.linux.syscalls import number_of, syscall
from sandboxd.guest import trees

_SET_FLAGS, _SYNC_WAKE_UP = 0x40082104, 1


def handlers_for(guest: int, loopback: Loopback, roots: list[int]) -> dict[str, Handler]:
    writable = metadata.Writable(roots)
    return {
        **metadata.handlers(writable),
        **Family(guest).handlers(),
        **Sockets(loopback, Local(writable)).handlers(),
        **devices.handlers(guest),
    }


def supervise(guest: int, lifeline: int, handover: socket.socket, handlers: dict[str, Handler]) -> None:
    """Return when the guest has died, or the daemon has let go of the lifeline."""
    ends = select.poll()
    for fd in (lifeline, syscall("pidfd_open", guest, 0)):
        ends.register(fd, select.POLLIN)
    if listener := socket.recv_fds(handover, 1, 1)[1]:  # else the guest has failed, and says why
        # On a thread, so that nothing that a command asks for can delay the end.
        threading.Thread(target=_answer, args=(listener[0], handlers, guest), daemon=True).start()
    ends.poll()


def end_all() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            for child in (children := trees.children(os.getpid())):
                os.kill(child, signal.SIGKILL)  # its own children then take its place
            # Waiting only after a kill, since the list can miss one that is just being adopted.
            os.waitpid(-1, 0 if children else os.WNOHANG)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def kill_strays(server: int) -> bool:
    """Kill what a killed supervisor left to the fork server. Returns whether there was any."""
    found = False
    for pid in trees.children(server):
        with contextlib.suppress(ProcessLookupError), contextlib.ExitStack() as stack:
            stack.callback(os.close, pidfd := syscall("pidfd_open", pid, 0))
            # A guest leaves the fork server's session, and nothing can return to one.
            if os.getsid(pid) != os.getsid(server) and pid in trees.children(server):
                syscall("pidfd_send_signal", pidfd, signal.SIGKILL, None, 0)
                found = True
    return found


def _answer(listener: int, by_name: dict[str, Handler], guest: int) -> None:
    handlers = {number_of(name): handler for name, handler in by_name.items()}
    with contextlib.suppress(OSError):  # since Linux 6.6, the two can take turns on one CPU
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    arrivals, waiting = select.poll(), deque[Notice]()
    arrivals.register(listener, select.POLLIN)
    try:
        while True:
            with contextlib.suppress(FileNotFoundError, InterruptedError):  # the caller has gone
                # Until a call is received, a signal can make it fail with EINTR. So none waits in the kernel.
                while not waiting or (listener, select.POLLIN) in arrivals.poll(0):
                    waiting.append(Notice(listener))
                notice = waiting.popleft()
                notice.answer(*_outcome(handlers[notice.number], notice))
    finally:
        os.kill(guest, signal.SIGKILL)


def _outcome(handler: Handler, notice: Notice) -> tuple[int | None, int]:
    try:
        with notice:  # closed before the answer: a copy of a socket would keep its port
            return handler(notice), 0
    except OSError as error:
        return 0, error.errno or errno.EINVAL
    except (ValueError, OverflowError, LookupError):  # arguments that make no sense
        return 0, errno.EINVAL
