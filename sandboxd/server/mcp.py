"""MCP's Streamable HTTP at /mcp."""

from aiohttp import web


def add_routes(app: web.Application) -> None:
    pass
