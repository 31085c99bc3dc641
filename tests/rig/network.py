"""A network namespace of a test's own, which has nothing but loopback."""

import contextlib
import ctypes
import os
import subprocess

from tests.rig import need, need_programs

_NEWNET = 0x40000000


@contextlib.contextmanager
def own_network():
    """For this thread, and the threads and processes that it starts."""
    need(os.geteuid() == 0, "needs root")
    need_programs("ip")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outer:
        need(libc.unshare(_NEWNET) == 0, "this host refuses namespaces")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(outer.fileno(), _NEWNET) == 0
