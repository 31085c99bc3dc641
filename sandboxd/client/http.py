"""The blocking HTTP transport. It uses the standard library, which is quick to load."""

import contextlib
import http.client
import json
import os
import select
import socket
import ssl
import time
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeVar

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

CONNECT_SECONDS = 10
_FAULTS = (
    ConnectionError,
    TimeoutError,
    ssl.SSLError,
    EOFError,
    http.client.HTTPException,
    json.JSONDecodeError,
)
_Answer = TypeVar("_Answer")
Connection = http.client.HTTPConnection
Response = http.client.HTTPResponse


@cache
def tls_context(ca: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise BadRequest(f"cannot use the CA file {ca}: {error.strerror or error}") from None


class HttpTransport:
    """Thread-safe: each call takes a connection from the pool."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._idle: list[tuple[int, Connection]] = []

    def call(self, request: Request) -> Any:
        def attempt() -> Any:
            connection, response = self._send(request)
            with self._watching(connection):
                body = response.read()
            self._release(connection)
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
        with self._watching(connection), response:
            if request.is_download:
                yield {"event": "start", "length": response.length}
                while data := response.read(CHUNK):
                    yield {"event": "stdout", "data": data}
                if response.length:
                    raise EOFError("the download was cut short")
                event: Json = {"event": "exit"}
            else:
                while (event := parse_event(response.readline()))["event"] != "exit":
                    yield event | {"data": response.read(event["size"])} if "size" in event else event
                response.read()
        self._release(connection)
        yield event

    def asynchronous(self) -> AsyncTransport:
        from sandboxd.client.async_http import AsyncHttpTransport  # aiohttp is slow to load

        return AsyncHttpTransport(self)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    def _retrying(self, request: Request, attempt: Callable[[], _Answer]) -> _Answer:
        retries = Retries(request, self.endpoint.patience)
        while True:
            try:
                return attempt()
            except SandboxError as error:
                time.sleep(retries.pause_after(error))

    def _send(self, request: Request) -> tuple[Connection, Response]:
        kind, body = request.encoded()
        connection = self._take()
        with self._watching(connection):
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # a refusal may be waiting
                connection.request(
                    request.method,
                    self.endpoint.target(request),
                    body,
                    self.endpoint.headers(request) | {"Content-Type": kind},
                )
            return connection, connection.getresponse()

    @contextlib.contextmanager
    def _watching(self, connection: Connection) -> Generator[None, None, None]:
        """Hang up on any failure or interrupt, which also ends a command that is running."""
        try:
            yield
        except BaseException as error:
            connection.close()
            if isinstance(error, _FAULTS) and not isinstance(error, SandboxError):
                raise self.endpoint.lost(error) from None
            raise

    def _release(self, connection: Connection) -> None:
        if connection.sock:
            self._idle.append((os.getpid(), connection))

    def _take(self) -> Connection:
        with contextlib.suppress(IndexError):
            while True:
                owner, connection = self._idle.pop()
                if owner == os.getpid() and not _is_readable(connection.sock):  # else forked, or hung up on
                    return connection
                connection.close()
        return self._connect()

    def _connect(self) -> Connection:
        endpoint = self.endpoint
        if endpoint.tls:
            context = tls_context(endpoint.ca)
            connection: Connection = http.client.HTTPSConnection(
                endpoint.host, timeout=CONNECT_SECONDS, context=context
            )
        else:
            connection = Connection(endpoint.host or "localhost", timeout=CONNECT_SECONDS)
        try:
            if endpoint.socket:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.connect(endpoint.socket)
            else:
                connection.connect()
                connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        except OSError as error:
            connection.close()
            raise endpoint.lost(error, connected=False) from None
        connection.sock.settimeout(None)  # the daemon has the deadlines
        return connection


def _is_readable(sock: socket.socket) -> bool:
    if not hasattr(select, "poll"):  # Windows
        return bool(select.select([sock], [], [], 0)[0])
    poller = select.poll()
    poller.register(sock, select.POLLIN)
    return bool(poller.poll(0))
