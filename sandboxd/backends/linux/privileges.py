"""Giving up capabilities and ids, and taking on limits."""

import contextlib
import os
import resource
import signal
import struct
from typing import Any

from sandboxd.backends.linux.syscalls import prctl, syscall

_SET_PDEATHSIG, _SET_DUMPABLE, _CAPBSET_DROP, _SET_NO_NEW_PRIVS = 1, 4, 24, 38
_CAPABILITY_VERSION = 0x20080522


def forbid_new() -> None:
    prctl(_SET_NO_NEW_PRIVS, 1)


def empty_bounding_set() -> None:
    """So that no exec brings a capability back, not even as uid 0."""
    with open("/proc/sys/kernel/cap_last_cap", "rb") as file:
        for capability in range(int(file.read()) + 1):
            prctl(_CAPBSET_DROP, capability)


def become(uid: int, gid: int) -> None:
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)


def drop() -> None:
    """Hold no capability, be closed to ptrace and /proc from commands, and die with the parent."""
    syscall("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
    prctl(_SET_DUMPABLE, 0)
    prctl(_SET_PDEATHSIG, signal.SIGKILL)  # last, because a change of ids clears it


def prefer_as_oom_victim() -> None:
    """When the host runs out of memory, a sandbox goes before the daemon."""
    with contextlib.suppress(PermissionError), open("/proc/self/oom_score_adj", "wb", buffering=0) as file:
        file.write(b"1000")


def take_limits(limits: dict[str, Any], host: str = "") -> None:
    """Apply the `order` of a `cgroups.Group`. `host` is where the host's root is."""
    for path in limits["join"]:
        with open(host + path, "wb", buffering=0) as file:
            file.write(b"0")
    for name, value in limits["rlimits"].items():
        kind = getattr(resource, name)
        value = min(value, resource.getrlimit(kind)[1] % (1 << 64))
        resource.setrlimit(kind, (value, value))
    if limits["cpus"]:
        os.sched_setaffinity(0, limits["cpus"])
