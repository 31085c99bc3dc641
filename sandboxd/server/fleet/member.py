"""Makes a daemon one replica of a fleet."""

import contextlib

from aiohttp import web

from sandboxd.errors import BadRequest
from sandboxd.server.config import Config


def join(app: web.Application, config: Config) -> contextlib.AbstractAsyncContextManager[None]:
    raise BadRequest("--fleet-pod: this build cannot join a fleet")
