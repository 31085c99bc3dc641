"""What is mounted in a process's namespace. It is read both inside the container and from the host."""

import os
import re
from typing import NamedTuple


class Mounted(NamedTuple):
    device: bytes
    root: str  # the path within its file system, under the name that it has now
    writable: bool


def mounted(pid: int | str = "self") -> dict[str, Mounted]:
    """By mount point, the last mount there."""
    with open(f"/proc/{pid}/mountinfo", "rb") as file:
        return {
            _unescaped(point): Mounted(device, _unescaped(root), options.startswith(b"rw"))
            for _, _, device, root, point, options, *_ in map(bytes.split, file)
        }


def _unescaped(path: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), path))
