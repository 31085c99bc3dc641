"""A session for asyncio on whichever loop a harness runs.

A pool of connections belongs to one loop, and harnesses start and drop loops without telling their tools.
"""

import asyncio
import atexit
from collections.abc import AsyncGenerator

from sandboxd.client.asynchronous import AsyncSession
from sandboxd.client.http import HttpTransport
from sandboxd.client.sync import Session

Loop = asyncio.AbstractEventLoop
_pools: dict[AsyncSession, tuple[Loop, AsyncGenerator[None, None]]] = {}


class Twins:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._by_loop: dict[Loop, AsyncSession] = {}

    async def current(self) -> AsyncSession:
        loop = asyncio.get_running_loop()
        if (twin := self._by_loop.get(loop)) is None:
            twin = self._by_loop[loop] = self._session.asynchronous()
            if isinstance(self._session.transport, HttpTransport):
                _pools[twin] = loop, (pool := self._pool(loop, twin))
                await anext(pool)
        return twin

    def close(self) -> None:
        """Safe on any thread, and in a finalizer."""
        for loop, twin in list(self._by_loop.items()):
            if twin in _pools and not loop.is_closed():
                loop.call_soon_threadsafe(lambda twin: asyncio.ensure_future(_close(twin)), twin)

    async def _pool(self, loop: Loop, twin: AsyncSession) -> AsyncGenerator[None, None]:
        """Closing its generators is the one notice that a loop gives of its end."""
        try:
            yield
        finally:
            del self._by_loop[loop], _pools[twin]
            await twin.client.close()


async def _close(twin: AsyncSession) -> None:
    await twin.client.close()  # first, so that the generator has nothing to wait for while the loop ends
    if twin in _pools:
        await _pools[twin][1].aclose()


@atexit.register
def _close_idle_loops() -> None:
    """A harness's `run_sync` may leave its loop open for good."""
    for loop in {loop for loop, _ in _pools.values()}:
        if not (loop.is_closed() or loop.is_running()):
            loop.run_until_complete(loop.shutdown_asyncgens())
