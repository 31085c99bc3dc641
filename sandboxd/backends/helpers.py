"""The daemon's side of its helper processes: starting a fork server, and talking to its children."""

import asyncio
import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
from typing import Any

from sandboxd import data
from sandboxd.errors import GuestLost, Unenforceable

START_SECONDS = 60


def helper_command(module: str, *packages: str) -> list[str]:
    """The command that runs `module.main()` with nothing but sandboxd and these packages to import."""
    folders = [f"sandboxd={os.path.dirname(data.PACKAGE)}"]
    for name in packages:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise Unenforceable(f"the Python package {name} is not installed")
        folder = os.path.dirname(spec.origin)
        folders.append(f"{name}={os.path.dirname(folder) if spec.submodule_search_locations else folder}")
    boot = os.path.join(data.PACKAGE, "backends", "boot.py")
    return [sys.executable, "-I", "-S", "-X", "utf8", boot, module, *folders]


class ForkServer:
    """A small clean interpreter that forks on request. When its socket closes, it and its children exit."""

    def __init__(self, module: str, *packages: str) -> None:
        self._command = helper_command(module, *packages)
        self._start()

    def fork(self, job: str, *fds: int) -> socket.socket:
        """Have a child do a job, and return a socket to that child."""
        if self._process.poll() is not None:
            self._control.close()
            self._start()
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):  # with room for a whole chunk, a transfer takes half the wake-ups
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        with theirs, contextlib.suppress(ConnectionError):  # then the child's socket reads as closed
            socket.send_fds(self._control, [job.encode()], [theirs.fileno(), *fds])
        ours.setblocking(False)
        return ours

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        with theirs:
            self._process = subprocess.Popen(
                self._command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=env,
                start_new_session=True,
            )


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


async def ask(child: socket.socket, order: dict[str, Any]) -> tuple[dict[str, Any], list[int]]:
    """Give a forked child its order, and return its report with any descriptors. No command has run yet."""
    try:
        async with asyncio.timeout(START_SECONDS):
            with contextlib.suppress(ConnectionError):  # a child that failed early has left its reason
                await asyncio.get_running_loop().sock_sendall(child, json.dumps(order).encode() + b"\n")
            await readable(child.fileno())
        message, fds, _, _ = socket.recv_fds(child, 1 << 16, 8)
    except (TimeoutError, ConnectionError):
        message, fds = b"", []
    for fd in fds:
        os.set_inheritable(fd, False)
    if not message:
        raise GuestLost("the guest died or stalled while it was being confined; try again")
    report = json.loads(message)
    if "error" in report:
        raise Unenforceable(report["error"])
    return report, fds
