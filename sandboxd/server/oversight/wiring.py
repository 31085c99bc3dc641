"""Puts a daemon's overseers and their routes in place."""

from aiohttp import web

from sandboxd.errors import Unavailable, describe
from sandboxd.oversight import trail
from sandboxd.oversight.acts import Overseer
from sandboxd.oversight.approvals import Approvals
from sandboxd.oversight.audit import Audit
from sandboxd.oversight.breaker import Breaker
from sandboxd.oversight.gate import Gate
from sandboxd.oversight.writer import Writer
from sandboxd.server.http import NODE
from sandboxd.server.oversight import console, routes
from sandboxd.server.oversight.options import OversightOptions
from sandboxd.sessions.store import Store


def overseers(options: OversightOptions, store: Store) -> list[Overseer]:
    gate = Gate(
        Approvals(options.approval_timeout), Breaker(options.breaker_denials, options.breaker_cooldown)
    )
    if options.audit == "off":
        return [gate]
    folder = trail.folder_in(store.folder)
    try:
        return [gate, Audit(Writer(folder, options.audit_size), full=options.audit == "full")]
    except OSError as error:
        raise describe(error, f"use the audit trail in {folder}") from None


def add_routes(app: web.Application) -> None:
    for overseer in app[NODE].overseers:
        if isinstance(overseer, Gate):
            app[routes.GATE] = overseer
        elif isinstance(overseer, Audit):
            app[routes.TRAIL] = overseer.writer
    app.add_routes([*routes.routes, *console.routes])
    app.on_shutdown.append(_withdraw_calls)


async def _withdraw_calls(app: web.Application) -> None:
    """Connections wait on, since a running command may need one to finish."""
    error = Unavailable("the node is stopping, so the call that waited for approval was not run")
    app[routes.GATE].withdraw(lambda act: act.request is not None, error)
