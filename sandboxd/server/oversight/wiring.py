"""Puts a daemon's overseers and their routes in place."""

from aiohttp import web

from sandboxd.oversight.acts import Overseer
from sandboxd.server.oversight.options import OversightOptions
from sandboxd.sessions.store import Store


def overseers(options: OversightOptions, store: Store) -> list[Overseer]:
    return []


def add_routes(app: web.Application) -> None:
    pass
