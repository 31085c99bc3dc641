"""Bounds on what a subject can make the daemon hold: large bodies, and unread answers."""

import asyncio
from collections import Counter

from aiohttp import web

from sandboxd.errors import Busy

# Anything smaller is bounded by the number of connections.
LARGE = 1 << 20
MAX_HELD = 512 << 20
STALL_SECONDS = 60


class Holdings:
    def __init__(self, what: str) -> None:
        self._what = what
        self._held: Counter[str] = Counter()

    def check(self, subject: str) -> None:
        if self._held.get(subject, 0) > MAX_HELD:
            raise Busy(f"the node holds over {MAX_HELD >> 20} MiB of your {self._what}; wait")

    def add(self, subject: str, size: int) -> None:
        """Until this request's answer is sent, which is when aiohttp ends its task."""

        def release(_: object) -> None:
            self._held -= Counter({subject: size})

        task = asyncio.current_task()
        assert task
        self._held[subject] += size
        task.add_done_callback(release)


BODIES, UNREAD = web.AppKey("bodies", Holdings), web.AppKey("unread", Holdings)


def drop_if_stalled(request: web.Request) -> None:
    """Hang up on a caller who stops reading this answer."""
    task, transport, loop = asyncio.current_task(), request.transport, asyncio.get_running_loop()

    def look(before: int) -> None:
        if task and transport and not (task.done() or transport.is_closing()):
            if (unsent := transport.get_write_buffer_size()) == before:
                return transport.abort()
            loop.call_later(STALL_SECONDS, look, unsent)

    loop.call_soon(look, -1)
