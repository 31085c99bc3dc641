"""TCP: a command reaches its sandbox's own servers and the egress proxy, on the host's loopback."""

import errno
import ipaddress
import os
import select
import socket
import struct
from collections import defaultdict, deque
from functools import cache
from typing import Any

from sandboxd.backends.landlock.notices import failure
from sandboxd.backends.linux.syscalls import syscall

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_LOCALHOST = "127.0.0.1"
_DEVICE = b"lo\0"
_SO_COOKIE = 57
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_COOKIE_IN_ANSWER = slice(60, 68)
_HANDSHAKE_MS = 200
_UNSPECIFIED = bytes(16)


class Loopback:
    def __init__(self, proxy: socket.socket, guest: socket.socket) -> None:
        """`proxy` holds the proxy's port. Each connection to it is accepted here, and sent to `guest`."""
        self._proxy, self._guest = proxy, guest
        # By port, the sandbox's latest listeners. The kernel gives no two sockets the same cookie.
        self._cookies: dict[int, deque[bytes]] = defaultdict(lambda: deque(maxlen=16))

    def bind(self, held: socket.socket, address: bytes) -> None:
        host, _ = _parse(held, address)
        if not (host.is_loopback or host.is_unspecified):
            raise failure(errno.EADDRNOTAVAIL)
        _keep_on_loopback(held)
        syscall("bind", held.fileno(), address, len(address))

    def listen(self, held: socket.socket) -> None:
        _keep_on_loopback(held)  # one that is not bound yet takes a port on every address
        held.listen(socket.SOMAXCONN)
        cookie, cookies = (
            held.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8),
            self._cookies[held.getsockname()[1]],
        )
        if cookie not in cookies:
            cookies.append(cookie)

    def connect(self, held: socket.socket, address: bytes) -> None:
        host, port = _parse(held, address)
        if host.is_unspecified:
            host = type(host)(_LOCALHOST if host.version == 4 else "::1")
        if not host.is_loopback:
            raise failure(errno.ENETUNREACH)
        if (str(host), port) == self._proxy.getsockname():
            return self._connect_to_proxy(held, host, port)
        if port not in self._cookies or _listener_at(host, port) not in self._cookies[port]:
            raise failure(errno.ECONNREFUSED)
        _connect(held, host, port)

    def _connect_to_proxy(self, held: socket.socket, host: Address, port: int) -> None:
        """The port listens only for this moment, so no one else on the host can use the proxy."""
        with reserve_port(port) as listener:
            listener.listen()
            listener.settimeout(_HANDSHAKE_MS / 1000)
            _connect(held, host, port)
            own_host, own_port = held.getsockname()[:2]
            while True:
                connection, peer = listener.accept()
                with connection:
                    if peer == (own_host.removeprefix("::ffff:"), own_port):
                        self._guest.sendmsg([b"."], _rights(connection), socket.MSG_DONTWAIT)
                        return


class Handover(socket.socket):
    """The guest's end, which stands in for a listener on the proxy's port."""

    address: tuple[str, int]

    def getsockname(self) -> Any:
        return self.address

    def accept(self) -> tuple[socket.socket, Any]:
        if not (fds := socket.recv_fds(self, 1, 1)[1]):
            raise failure(errno.ECONNABORTED)
        connection = socket.socket(fileno=fds[0])
        connection.set_inheritable(False)
        return connection, None


def reserve_port(port: int = 0, owner: list[int] | None = None) -> socket.socket:
    holder = socket.socket()
    if owner:  # only sockets of one user can share a port
        os.fchown(holder.fileno(), *owner)
    # A socket that has this option before it is bound may be given another sandbox's port.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, port != 0)
    holder.bind((_LOCALHOST, port))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return holder


@cache
def can_find_listeners() -> bool:
    """A kernel may be built without the socket diagnostics that say whose a port is."""
    with socket.create_server((_LOCALHOST, 0)) as probe:
        return bool(_listener_at(ipaddress.ip_address(_LOCALHOST), probe.getsockname()[1]))


def _listener_at(host: Address, port: int) -> bytes:
    """The cookie of the socket that would get a connection."""
    family = socket.AF_INET if host.version == 4 else socket.AF_INET6
    query = struct.pack("BBxxI", family, socket.IPPROTO_TCP, 0xFFFFFFFF)
    query += struct.pack("!HH16s16s", port, 0, host.packed, host.packed) + struct.pack("Iii", 1, -1, -1)
    header = struct.pack("IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(header + query)
            answer = kernel.recv(4096)
    except OSError:
        return b""
    return answer[_COOKIE_IN_ANSWER] if answer[4:6] == header[4:6] else b""


def _rights(connection: socket.socket) -> list[tuple[int, int, bytes]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", connection.fileno()))]


def _parse(held: socket.socket, address: bytes) -> tuple[Address, int]:
    if len(address) < (16 if held.family == socket.AF_INET else 24):
        raise failure(errno.EINVAL)
    host = ipaddress.ip_address(address[4:8] if held.family == socket.AF_INET else address[8:24])
    return getattr(host, "ipv4_mapped", None) or host, int.from_bytes(address[2:4])


def _keep_on_loopback(held: socket.socket) -> None:
    """Tied to this device, a server on every address still hears nothing from the network."""
    if held.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) != _DEVICE:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _DEVICE)


def _connect(held: socket.socket, host: Address, port: int) -> None:
    """Connect now or not at all: a handshake that went on could reach the port's next owner."""
    target = (f"::ffff:{host}" if held.family == socket.AF_INET6 and host.version == 4 else str(host), port)
    if (code := held.connect_ex(target)) == errno.EINPROGRESS:
        waiting = select.poll()
        waiting.register(held, select.POLLOUT)
        if waiting.poll(_HANDSHAKE_MS):
            code = held.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            syscall("connect", held.fileno(), _UNSPECIFIED, len(_UNSPECIFIED))
    if code:
        raise failure(errno.ETIMEDOUT if code == errno.EINPROGRESS else code)
