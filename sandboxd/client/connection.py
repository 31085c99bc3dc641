"""One blocking HTTP/1.1 connection, parsed by llhttp. `http.client` would add a tenth to each command."""

import os
import select
import socket
from collections.abc import Iterable, Iterator

from httptools import HttpParserCallbackError, HttpParserError, HttpParserUpgrade, HttpResponseParser

from sandboxd.client.transport import CHUNK

_FIRST_READ = 16 << 10  # malloc would map a whole chunk anew for each small answer


class Connection:
    def __init__(self, sock: socket.socket, host: str) -> None:
        self.sock, self._host, self._owner = sock, host, os.getpid()

    def send(self, method: str, target: str, headers: dict[str, str], body: bytes | Iterable[bytes]) -> None:
        """Should the server hang up midway, its refusal may be waiting, so that is no failure yet."""
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        for part in _parts(f"{method} {target} HTTP/1.1\r\nHost: {self._host}\r\n{fields}".encode(), body):
            try:
                self.sock.sendall(part)
            except OSError:
                return

    def is_fresh(self) -> bool:
        """Whether it is still this process's, and the server has not hung up since its last answer."""
        if self._owner != os.getpid():
            return False
        if not hasattr(select, "poll"):  # Windows
            return not select.select([self.sock], [], [], 0)[0]
        poller = select.poll()
        poller.register(self.sock, select.POLLIN)
        return not poller.poll(0)

    def close(self) -> None:
        self.sock.close()


def _parts(head: bytes, body: bytes | Iterable[bytes]) -> Iterator[bytes | memoryview]:
    if isinstance(body, bytes):
        yield b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body[:CHUNK])
        if len(body) > CHUNK:
            yield memoryview(body)[CHUNK:]
    else:
        yield head + b"Transfer-Encoding: chunked\r\n\r\n"
        yield from (b"%x\r\n%b\r\n" % (len(piece), piece) for piece in body if piece)
        yield b"0\r\n\r\n"


class Response:
    """The next answer on a connection. Any failure to read it whole is an `EOFError`."""

    def __init__(self, connection: Connection) -> None:
        self.status, self.keeps_alive = 0, False
        self.length: int | None = None
        self._sock, self._buffer = connection.sock, bytearray()
        self._is_framed = self._is_over = False
        self._parser = HttpResponseParser(self)
        while not self.status:
            self._receive()

    def read(self, size: int | None = None) -> bytes:
        """So many bytes, or all that are left."""
        while (size is None or len(self._buffer) < size) and not self._is_over:
            self._receive()
        data = bytes(memoryview(self._buffer)[:size])
        del self._buffer[:size]
        return data

    def readline(self) -> bytes:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0 and not self._is_over:
            searched = len(self._buffer)
            self._receive()
        return self.read(end + 1 or None)

    def _receive(self) -> None:
        try:
            self._parser.feed_data(data := self._sock.recv(CHUNK if self.status else _FIRST_READ))
        except OSError as error:
            raise EOFError(error.strerror or str(error)) from None
        except HttpParserCallbackError as error:  # such as an interrupt
            raise error.__context__ or error from None
        except (HttpParserError, HttpParserUpgrade):
            raise EOFError("the answer is not HTTP") from None
        if not data:
            if self._is_framed or not self.status:
                raise EOFError("the connection was closed before the answer was whole")
            self._is_over = True

    # The parser calls these.

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) in (b"content-length", b"transfer-encoding"):
            self._is_framed, self.length = True, int(value) if name == b"content-length" else None

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # else another answer follows
            self.status = status

    def on_body(self, data: bytes) -> None:
        self._buffer += data

    def on_message_complete(self) -> None:
        self._is_over, self.keeps_alive = bool(self.status), self._parser.should_keep_alive()
