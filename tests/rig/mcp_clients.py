"""The MCP SDK's own client, on each transport. This needs the `mcp` extra."""

import contextlib
import os
import sys
from pathlib import Path

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client


@contextlib.asynccontextmanager
async def over_http(daemon, token=None, path="/mcp", **options):
    headers = {"Authorization": f"Bearer {token or daemon.token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False) as http,
        Client(streamable_http_client(daemon.url + path, http_client=http), **options) as client,
    ):
        yield client


def over_stdio(*flags, cwd=None, env=None, **options):
    command, env = str(Path(sys.executable).with_name("sandbox")), os.environ | (env or {})
    return Client(StdioServerParameters(command=command, args=["mcp", *flags], cwd=cwd, env=env), **options)
