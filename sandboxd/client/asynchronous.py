"""The asyncio client. It mirrors the blocking one, whose docstrings apply."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Self, Unpack

from sandboxd.client.core import ClientCore, Options, ProcessCore, SessionCore
from sandboxd.client.method import Awaiting
from sandboxd.client.results import Event, Json
from sandboxd.client.sync import PATIENCE, Client, LocalPath, Session
from sandboxd.client.transfers import Progress
from sandboxd.client.transport import AsyncTransport, Request, Transport
from sandboxd.errors import SessionGone


async def _events(transport: AsyncTransport, request: Request) -> AsyncGenerator[Event, None]:
    async with contextlib.aclosing(transport.events(request)) as events:
        async for event in events:
            yield Event.of(event)


class AsyncProcess(ProcessCore, Awaiting):
    def attach(self, offset: int = 0, *, follow: bool = True) -> AsyncGenerator[Event, None]:
        return _events(self.transport, self._attach(offset, follow))


class AsyncSession(SessionCore[AsyncProcess], Awaiting):
    def __init__(self, client: "AsyncClient", id: str, info: Json | None = None) -> None:
        self.client, self.transport, self.id, self.url = client, client.transport, id, (info or {}).get("url")
        self.on_exit: Callable[[], Awaitable[None]] | None = None
        self._narrowings = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        if self.on_exit:
            with contextlib.suppress(SessionGone):
                await self.on_exit()

    @property
    def blocking(self) -> Session:
        """The same session, for a thread."""
        session = Client(transport=self.transport.blocking).session(self.id)
        session._narrowings = self._narrowings
        return session

    def process(self, id: str) -> AsyncProcess:
        return AsyncProcess(self, self.transport, id)

    def stream(
        self,
        command: str | Sequence[str],
        *,
        stdin_open: bool = False,
        buffer: bool = False,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Event, None]:
        return _events(self.transport, self._stream(command, stdin_open, buffer, options))

    async def read_bytes(self, path: str) -> bytes:
        events = self.transport.events(self.transfer("GET", "/file", path))
        return b"".join([event.get("data", b"") async for event in events])

    # These four read or write local files, which blocks.

    async def upload(self, local: LocalPath, path: str, *, progress: Progress | None = None) -> None:
        await asyncio.to_thread(self.blocking.upload, local, path, progress=progress)

    async def download(self, path: str, local: LocalPath, *, progress: Progress | None = None) -> None:
        await asyncio.to_thread(self.blocking.download, path, local, progress=progress)

    async def push(self, local: LocalPath, path: str = ".", *, progress: Progress | None = None) -> None:
        await asyncio.to_thread(self.blocking.push, local, path, progress=progress)

    async def pull(self, path: str, local: LocalPath, *, progress: Progress | None = None) -> list[str]:
        return await asyncio.to_thread(self.blocking.pull, path, local, progress=progress)


class AsyncClient(ClientCore[AsyncSession], Awaiting):
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        ca: str | None = None,
        patience: float = PATIENCE,
        transport: Transport | None = None,
    ) -> None:
        client = Client(url, token, ca=ca, patience=patience, transport=transport)
        self.transport, self.default_session = client.transport.asynchronous(), client.default_session

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.transport.close()

    def _session(self, ref: str, info: Json | None = None, owned: bool = False) -> AsyncSession:
        session = AsyncSession(self, ref, info)
        session.on_exit = session.destroy if owned else None
        return session


def twin_of(session: Session) -> AsyncSession:
    twin = AsyncClient(transport=session.transport).session(session.id)
    twin.url, twin._narrowings = session.url, session._narrowings

    async def close() -> None:
        try:
            await asyncio.to_thread(session.close)
        finally:
            await twin.client.close()

    twin.on_exit = close
    return twin
