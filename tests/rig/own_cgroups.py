"""`own_cgroups.py NAME PROGRAM...` runs a program to which new cgroups, beneath the caller's, are the roots.

Podman makes its cgroups at the root of each hierarchy. Run this in a mount namespace of its own.
"""

import ctypes
import os
import sys
from pathlib import Path

from tests.rig.as_user import mount

_ROOT, _NEWCGROUP = Path("/sys/fs/cgroup"), 0x2000000

if __name__ == "__main__":
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    unified = (_ROOT / "cgroup.controllers").exists()
    # A new cpuset has no cores, so it cannot be joined.
    names = [""] if unified else [name for name in own if name not in ("", "cpuset", "name=systemd")]
    for name in names:
        folder = _ROOT / name / own[name].lstrip("/") / sys.argv[1]
        folder.mkdir()
        (folder / "cgroup.procs").write_text("0")
    assert ctypes.CDLL(None).unshare(_NEWCGROUP) == 0
    assert ctypes.CDLL(None).umount2(bytes(_ROOT), 2) == 0
    mount("none", _ROOT, "cgroup2" if unified else "tmpfs", 0)
    for name in filter(None, names):
        (_ROOT / name).mkdir()
        mount("none", _ROOT / name, "cgroup", 0, name)
    os.execvp(sys.argv[2], sys.argv[2:])
