"""`sandbox mcp`: the session's tools over MCP, on standard input and output."""

import signal

from sandboxd.cli.program import Arguments, Command
from sandboxd.cli.target import open_session, session_flags
from sandboxd.errors import Unenforceable


def _serve(arguments: Arguments) -> None:
    import asyncio  # slow to load, and completion reads every command's flags

    try:
        from sandboxd.adapters.mcp import serve_stdio
    except ImportError as error:
        raise Unenforceable(str(error)) from None
    with open_session(arguments) as session:
        session.info()  # a wrong URL or token ends the server now, where its client shows why
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # the SDK cannot be woken from reading its input
        asyncio.run(serve_stdio(session))


COMMANDS = {"mcp": Command(_serve, session_flags)}
