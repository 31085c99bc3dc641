"""The daemon's life: put the parts together, listen, and drain when told to stop."""

import asyncio
import contextlib
import logging
import os
import resource
import signal
import socket
import sys

from aiohttp import web

from sandboxd.egress.credentials import secret_of
from sandboxd.errors import BadRequest, describe
from sandboxd.policy import hosts
from sandboxd.server import mcp
from sandboxd.server.app import finish_app, make_app
from sandboxd.server.config import Config
from sandboxd.server.http import PUBLIC_URL
from sandboxd.server.oversight import wiring as oversight
from sandboxd.server.signing import MAX_LENGTH
from sandboxd.server.tokens import Tokens, fixed_token
from sandboxd.sessions.node import Node
from sandboxd.sessions.store import Store

_BACKLOG = 4096
log = logging.getLogger("sandboxd")


async def serve(config: Config) -> None:
    fixed, settings, stop = fixed_token(), config.settings(), asyncio.Event()
    for credential in settings.ceiling.network.credentials:
        secret_of(credential)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    _raise_descriptor_limit()
    async with contextlib.AsyncExitStack() as stack:
        store = stack.enter_context(contextlib.closing(Store(config.state_dir)))
        node = await Node.open(settings, store, oversight.overseers(config, store))
        stack.push_async_callback(node.close)
        tokens = Tokens(node, config.key_file, fixed)
        stack.callback(asyncio.create_task(tokens.follow_ledger()).cancel)
        app = make_app(node, tokens)
        app[PUBLIC_URL] = config.public_url or ""
        oversight.add_routes(app)
        mcp.add_routes(app)
        if config.node_name():
            from sandboxd.server.fleet.member import join  # a single node loads none of it

            await stack.enter_async_context(join(app, config))
        finish_app(app)
        runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=config.drain / 2000,  # aiohttp waits this long twice
            max_field_size=MAX_LENGTH + 100,
            max_line_size=MAX_LENGTH,
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        _announce(node, tokens, [await _listen(runner, address) for address in config.listen])
        await stop.wait()
        node.draining = True
        log.info("stopping: calls in flight have %g seconds", config.drain / 1000)


async def _listen(runner: web.AppRunner, address: str) -> str:
    """Start listening, and return the URL."""
    try:
        if address.startswith("unix:"):
            path = os.path.abspath(address.removeprefix("unix:"))
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(path) == 0:
                    raise BadRequest(f"--listen: something else is listening on {path}")
            await web.UnixSite(runner, path, backlog=_BACKLOG).start()
            return f"unix:{path}"
        host, _, port = address.rpartition(":")
        if not (host and port.isdigit() and int(port) < 65536):
            raise BadRequest(f"--listen: {address!r} is not HOST:PORT or unix:PATH")
        await web.TCPSite(runner, host.strip("[]"), int(port), backlog=_BACKLOG).start()
    except OSError as error:
        raise describe(error, f"listen on {address}") from None
    return f"http://{hosts.join_port(*runner.addresses[-1][:2])}"


def _announce(node: Node, tokens: Tokens, urls: list[str]) -> None:
    backend = node.host.backend
    for gap in node.enforced["gaps"]:
        log.warning("not enforced: %s", gap)
    if not backend.remaps and node.settings.workspace != "/workspace":
        log.warning(
            "on this backend /workspace works in path and cwd, but not in command text: use $WORKSPACE"
        )
    if tokens.file:
        log.info("the token is in %s", tokens.file)
        if sys.stderr.isatty():
            print(f"\n  export SANDBOX_URL={urls[0]} SANDBOX_TOKEN={tokens.fixed}\n", file=sys.stderr)
    log.info("listening on %s with the %s backend", " ".join(urls), backend.name)


def _raise_descriptor_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):  # macOS has a lower bound than the one it reports
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
