"""What every route shares: the origin and token checks, bounded bodies, and JSON answers and errors."""

import asyncio
import functools
import logging
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic_core import from_json, to_json

from sandboxd.errors import BadRequest, Denied, SandboxError, TooLarge, Unauthorized, describe
from sandboxd.media import JSON, RAW
from sandboxd.policy.caller import Caller
from sandboxd.server.connections import Connection
from sandboxd.server.holdings import BODIES, LARGE, STALL_SECONDS, UNREAD, Structure, drop_if_stalled
from sandboxd.server.tokens import Tokens
from sandboxd.sessions.node import Node
from sandboxd.wire.base import MAX_BODY
from sandboxd.wire.operations import with_bytes

NODE = web.AppKey("node", Node)
TOKENS = web.AppKey("tokens", Tokens)
PUBLIC_URL = web.AppKey("public_url", str)
REQUEST_ID = ContextVar("request_id", default="")
log = logging.getLogger("sandboxd")

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
Endpoint = Callable[[web.Request, Caller], Awaitable[Any]]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def endpoint(serve: Endpoint) -> Handler:
    """A route that needs a token. `serve` returns a response, or a value to send as JSON."""

    @functools.wraps(serve)
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            caller = authenticate(request)
            if request.method != "DELETE":
                request.app[UNREAD].check(caller.subject)
            answer = await serve(request, caller)
        except Exception as error:
            return error_response(as_error(error))
        response = answer if isinstance(answer, web.StreamResponse) else json_response(answer)
        if isinstance(body := getattr(response, "body", None), bytes) and len(body) > LARGE:
            request.app[UNREAD].add(caller.subject, len(body))
            drop_if_stalled(request)
        return response

    return handle


def authenticate(request: web.Request) -> Caller:
    origin = request.headers.get("Origin")
    if origin is not None and origin.partition("://")[2] not in (request.host, _public_host(request)):
        raise Denied("a request from another site's page is refused")
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token:
        raise Unauthorized("a token is required: send the header Authorization: Bearer TOKEN")
    return vouch(request, request.app[TOKENS].authenticate(token.strip()))


def vouch(request: web.Request, caller: Caller) -> Caller:
    """The request has proved who sent it, so its connection is no stranger's."""
    connection_of(request).vouch(caller)
    return caller


def connection_of(request: web.Request) -> Connection:
    return cast(Connection, request.protocol)


def request_id(request: web.Request) -> str:
    return connection_of(request).request_id


def base_url(request: web.Request) -> str:
    """Where this caller reaches the node. It is told to no one else, so a forged header misleads no one."""
    if public := request.app[PUBLIC_URL]:
        return public
    scheme, host, prefix = (_forwarded(request, part) for part in ("proto", "host", "prefix"))
    address = request.get_extra_info("sockname")
    if isinstance(address, str) and not (scheme or host):
        return f"unix:{address}:"
    return f"{scheme or request.scheme}://{host or request.host}{prefix.rstrip('/')}"


def _forwarded(request: web.Request, part: str) -> str:
    """What the proxy nearest to the caller says."""
    standard = request.forwarded[0].get(part) if request.forwarded else None
    return standard or request.headers.get(f"X-Forwarded-{part}", "").partition(",")[0].strip()


def _public_host(request: web.Request) -> str:
    # Another site's page cannot add a header without a preflight, and none is ever granted.
    return (
        request.app[PUBLIC_URL].partition("://")[2].partition("/")[0]
        or _forwarded(request, "host")
        or request.host
    )


def as_error(error: Exception) -> SandboxError:
    if not isinstance(error, SandboxError | ConnectionError):
        log.error("a request failed unexpectedly", exc_info=error)
    return describe(error, "serve the request")


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=to_json(value), status=status, content_type=JSON, headers=headers)


def error_response(error: SandboxError) -> web.Response:
    return json_response({"error": error.to_wire()}, error.status, _ERROR_HEADERS.get(error.status))


async def chunks(request: web.Request) -> AsyncIterator[bytes]:
    """The body as it arrives, already inflated."""
    try:
        while True:
            async with asyncio.timeout(STALL_SECONDS):
                chunk = await request.content.readany()
            if not chunk:
                return
            yield chunk
    except TimeoutError:
        raise BadRequest(f"the body stalled for {STALL_SECONDS} seconds") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise BadRequest("the body is cut short, or is not in its Content-Encoding") from None


async def read_body(request: web.Request) -> bytes | bytearray:
    content = request.content
    if content.is_eof() and not content.exception() and "Content-Encoding" not in request.headers:
        return content.read_nowait()
    caller, bodies, is_json = connection_of(request).caller, request.app[BODIES], True
    assert caller
    body, structure = bytearray(), Structure()
    if (request.content_length or 0) <= MAX_BODY:
        async for chunk in chunks(request):
            body += chunk
            if len(body) > MAX_BODY:
                break
            if len(body) > LARGE:
                bodies.add(caller.subject, len(chunk))
                bodies.check(caller.subject)
            if is_json:
                text, is_last, _ = chunk.partition(b"\n") if _is_raw(request) else (chunk, b"", b"")
                structure.feed(text)
                is_json = not is_last
        else:
            return body
    raise TooLarge("the body is over 128 MiB; upload a large file with PUT /sessions/{id}/file")


def parse_body(request: web.Request, body: bytes | bytearray) -> Any:
    if not _is_raw(request):
        return parse_json(body)
    if (end := body.find(b"\n")) < 0:
        raise BadRequest("a raw body is one line of JSON, and then the bytes")
    return with_bytes(parse_json(body[:end]), bytes(memoryview(body)[end + 1 :]))


def _is_raw(request: web.Request) -> bool:
    return request.headers.get("Content-Type") == RAW


def parse_json(text: bytes | bytearray | str, what: str = "the body") -> Any:
    """No text at all is an empty object."""
    try:
        return from_json(text if isinstance(text, str) else text.removeprefix(BOM_UTF8)) if text else {}
    except ValueError as error:
        raise BadRequest(f"{what} is not valid JSON: {error}") from None
