"""The asyncio HTTP transport."""

import asyncio
import contextlib
import io
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from sandboxd.client.http import CONNECT_SECONDS, HttpTransport, tls_context
from sandboxd.client.transport import CHUNK, Json, Request, Retries, parse_answer, parse_event
from sandboxd.errors import SandboxError

_Answer = TypeVar("_Answer")


class AsyncHttpTransport:
    def __init__(self, blocking: HttpTransport) -> None:
        self.blocking, self._endpoint = blocking, blocking.endpoint
        self._origin = f"{'https' if self._endpoint.tls else 'http'}://{self._endpoint.host or 'localhost'}"
        self._http: aiohttp.ClientSession | None = None

    async def call(self, request: Request) -> Any:
        async def attempt() -> Any:
            with self._watching():
                async with await self._send(request) as response:
                    return parse_answer(response.status, await response.read())

        return await self._retrying(request, attempt)

    async def events(self, request: Request) -> AsyncGenerator[Json, None]:
        async def attempt() -> aiohttp.ClientResponse:
            with self._watching():
                response = await self._send(request)
                if response.status >= 300:
                    parse_answer(response.status, await response.read())
                return response

        with self._watching():
            async with await self._retrying(request, attempt) as response:
                content = response.content
                if request.is_download:
                    yield {"event": "start", "length": response.content_length}
                    while data := await content.readany():
                        yield {"event": "stdout", "data": data}
                    event: Json = {"event": "exit"}
                else:
                    while (event := parse_event(await content.readline()))["event"] != "exit":
                        yield (
                            event | {"data": await content.readexactly(event["size"])}
                            if "size" in event
                            else event
                        )
                    await content.read()
        yield event

    async def close(self) -> None:
        self.blocking.close()
        if self._http:
            http, self._http = self._http, None
            await http.close()

    async def _retrying(self, request: Request, attempt: Callable[[], Awaitable[_Answer]]) -> _Answer:
        retries = Retries(request, self._endpoint.patience)
        while True:
            try:
                return await attempt()
            except SandboxError as error:
                await asyncio.sleep(retries.pause_after(error))

    async def _send(self, request: Request) -> aiohttp.ClientResponse:
        kind, body = request.encoded()
        assert body is None or isinstance(body, bytes), "files go through the blocking transport"
        return await self._session().request(
            request.method,
            URL(self._origin + self._endpoint.target(request), encoded=True),
            data=io.BytesIO(body) if body and len(body) > CHUNK else body,
            headers=self._endpoint.headers(request) | {"Content-Type": kind},
            allow_redirects=False,
        )

    def _session(self) -> aiohttp.ClientSession:
        if self._http is None:  # it belongs to a running loop
            endpoint = self._endpoint
            connector = (
                aiohttp.UnixConnector(endpoint.socket, limit=0)
                if endpoint.socket
                else aiohttp.TCPConnector(limit=0, ssl=tls_context(endpoint.ca) if endpoint.tls else True)
            )
            self._http = aiohttp.ClientSession(
                connector=connector,
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
                cookie_jar=aiohttp.DummyCookieJar(),
                read_bufsize=CHUNK,
            )
        return self._http

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise self._endpoint.lost(getattr(error, "os_error", error), connected=False) from None
        except (aiohttp.ClientError, EOFError, json.JSONDecodeError) as error:
            raise self._endpoint.lost(error) from None
