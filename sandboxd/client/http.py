"""The blocking HTTP transport. It loads little, so that a command line starts quickly."""

import contextlib
import json
import socket
import time
from collections.abc import Callable, Generator
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from sandboxd.client.connection import Connection, Response
from sandboxd.client.transport import (
    CHUNK,
    AsyncTransport,
    Endpoint,
    Json,
    Request,
    Retries,
    parse_answer,
    parse_event,
)
from sandboxd.errors import BadRequest, SandboxError

if TYPE_CHECKING:
    import ssl

CONNECT_SECONDS = 10
_Answer = TypeVar("_Answer")


@cache
def tls_context(ca: str | None) -> "ssl.SSLContext":
    import ssl  # slow to load

    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise BadRequest(f"cannot use the CA file {ca}: {error.strerror or error}") from None


class HttpTransport:
    """Thread-safe: each call takes a connection from the pool."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._idle: list[Connection] = []

    def call(self, request: Request) -> Any:
        def attempt() -> Any:
            connection, response = self._send(request)
            with self._watching(connection):
                body = response.read()
            self._release(connection, response)
            return parse_answer(response.status, body)

        return self._retrying(request, attempt)

    def events(self, request: Request) -> Generator[Json, None, None]:
        def attempt() -> tuple[Connection, Response]:
            connection, response = self._send(request)
            if response.status >= 300:
                with self._watching(connection), contextlib.closing(connection):
                    parse_answer(response.status, response.read())
            return connection, response

        connection, response = self._retrying(request, attempt)
        with self._watching(connection):
            if request.is_download:
                yield {"event": "start", "length": response.length}
                while data := response.read(CHUNK):
                    yield {"event": "stdout", "data": data}
                event: Json = {"event": "exit"}
            else:
                while (event := parse_event(response.readline()))["event"] != "exit":
                    yield event | {"data": response.read(event["size"])} if "size" in event else event
                response.read()
        self._release(connection, response)
        yield event

    def asynchronous(self) -> AsyncTransport:
        from sandboxd.client.async_http import AsyncHttpTransport  # aiohttp is slow to load

        return AsyncHttpTransport(self)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _retrying(self, request: Request, attempt: Callable[[], _Answer]) -> _Answer:
        retries = Retries(request, self.endpoint.patience)
        while True:
            try:
                return attempt()
            except SandboxError as error:
                time.sleep(retries.pause_after(error))

    def _send(self, request: Request) -> tuple[Connection, Response]:
        kind, body = request.encoded()
        headers = self.endpoint.headers(request) | {"Content-Type": kind}
        connection = self._take()
        with self._watching(connection):
            connection.send(request.method, self.endpoint.target(request), headers, body or b"")
            return connection, Response(connection)

    @contextlib.contextmanager
    def _watching(self, connection: Connection) -> Generator[None, None, None]:
        """Hang up on any failure or interrupt, which also ends a command that is running."""
        try:
            yield
        except BaseException as error:
            connection.close()
            if isinstance(error, EOFError | json.JSONDecodeError):
                raise self.endpoint.lost(error) from None
            raise

    def _release(self, connection: Connection, response: Response) -> None:
        if response.keeps_alive:
            self._idle.append(connection)
        else:
            connection.close()

    def _take(self) -> Connection:
        with contextlib.suppress(IndexError):
            while not (connection := self._idle.pop()).is_fresh():
                connection.close()
            return connection
        return self._connect()

    def _connect(self) -> Connection:
        endpoint = self.endpoint
        tls = tls_context(endpoint.ca) if endpoint.tls else None
        try:
            with contextlib.ExitStack() as failing:
                if endpoint.socket:
                    sock = failing.enter_context(socket.socket(socket.AF_UNIX))
                    sock.connect(endpoint.socket)
                else:
                    sock = failing.enter_context(socket.create_connection(endpoint.address, CONNECT_SECONDS))
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    sock = tls.wrap_socket(sock, server_hostname=endpoint.address[0]) if tls else sock
                failing.pop_all()
        except OSError as error:
            raise endpoint.lost(error, connected=False) from None
        sock.settimeout(None)  # the daemon has the deadlines
        return Connection(sock, endpoint.host or "localhost")
