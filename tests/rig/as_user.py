"""`as_user.py UID PROGRAM...` runs a program as an ordinary user, when the tests run as root.

Python and the toolchains may lie beneath a folder that is closed to others, such as /root. In a mount
namespace of its own, this puts an open folder there that holds just those.
"""

import ctypes
import os
import sys
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_NEWNS, _BIND, _RECURSIVE, _PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000


def mount(source, target, kind, flags, options=""):
    if _libc.mount(source.encode(), os.fsencode(target), kind.encode(), flags, options.encode()):
        raise OSError(ctypes.get_errno(), f"mount {target}")


def open_up(paths):
    closed = {}
    for path in map(Path, filter(os.path.isdir, paths)):
        for folder in reversed(path.parents):
            if not folder.stat().st_mode & 0o001:
                closed.setdefault(folder, set()).add(path.relative_to(folder).parts[0])
    if closed:
        assert _libc.unshare(_NEWNS) == 0
        mount("", "/", "", _RECURSIVE | _PRIVATE)
    for folder, names in sorted(closed.items()):
        hidden = os.open(folder, os.O_PATH)
        mount("tmpfs", folder, "tmpfs", 0, "mode=755")
        for name in names:
            (folder / name).mkdir()
            mount(f"/proc/self/fd/{hidden}/{name}", folder / name, "", _BIND | _RECURSIVE)


if __name__ == "__main__":
    uid = int(sys.argv[1])
    open_up([sys.base_prefix, os.path.dirname(__file__), *os.get_exec_path(), os.environ["RUSTUP_HOME"]])
    os.setgroups([])
    os.setresgid(uid, uid, uid)
    os.setresuid(uid, uid, uid)
    os.execvp(sys.argv[2], sys.argv[2:])
