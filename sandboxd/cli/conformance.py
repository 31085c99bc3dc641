"""`sandbox conformance URL`: the base cases of the protocol, against any SessionEnv server."""

import json
import os
import socket
from typing import Any
from urllib.parse import urlsplit

from sandboxd.cli.program import Arguments, Command, Parser, json_flag, print_json, print_table
from sandboxd.client import conformance
from sandboxd.client.http import HttpTransport
from sandboxd.client.transport import Endpoint, Json, Request
from sandboxd.errors import BadRequest, Unauthorized, Unreachable

_SECONDS, _MAX_ANSWER = 90, 16 << 20


class _Exact(Endpoint):
    """Another server's URL is its one endpoint, whatever the path."""

    def __init__(self, url: str, token: str) -> None:
        super().__init__(url, token or "none", None, 0)
        self.has_token = bool(token)

    def target(self, request: Request) -> str:
        if self.socket:
            return self.url.removeprefix("unix:").partition(":")[2] or "/"
        return urlsplit(self.url)._replace(scheme="", netloc="", fragment="").geturl() or "/"

    def headers(self, request: Request) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.has_token else {}


class _Examiner(HttpTransport):
    """Gives each answer as it came, with no retry, since the answers are what is on trial."""

    def send(self, body: Json) -> tuple[int, Any]:
        sock, response = self._send(
            Request("POST", body=body), lambda answer: answer.is_over or len(answer.body) > _MAX_ANSWER
        )
        sock.close()
        if response.status == 401:
            raise Unauthorized(
                "the server wants a token of its own; set SANDBOX_TOKEN, and unset any other SANDBOX_URL"
            )
        try:
            return response.status, json.loads(response.body)
        except (ValueError, RecursionError):
            raise ValueError(f"{body['op']}: HTTP {response.status} with a body that is not JSON") from None

    def _connect(self) -> socket.socket:
        sock = super()._connect()
        sock.settimeout(_SECONDS)
        return sock


def _define(parser: Parser) -> None:
    parser.add_argument("url", help="the server's endpoint. Its token is read from SANDBOX_TOKEN")
    parser.add_argument(
        "--workspace", metavar="DIR", help="the workspace's path on the server; by default, what pwd says"
    )
    json_flag(parser)


def _token_for(url: str) -> str:
    """The token of the daemon at SANDBOX_URL is not for a stranger's server."""
    theirs, ours = _Exact(url, ""), _Exact(os.environ.get("SANDBOX_URL") or url, "")
    is_same = (theirs.tls, theirs.host, theirs.socket) == (ours.tls, ours.host, ours.socket)
    return os.environ.get("SANDBOX_TOKEN", "") if is_same else ""


def _workspace(examiner: _Examiner) -> str:
    try:
        status, answer = examiner.send({"op": "exec", "command": "pwd"})
    except ValueError as error:
        raise BadRequest(f"{error}; is the URL a SessionEnv endpoint?") from None
    found = answer.get("stdout") if status < 300 and isinstance(answer, dict) else None
    return found.strip() if isinstance(found, str) and found.startswith("/") else "/workspace"


def _fault(case: conformance.Case, examiner: _Examiner, workspace: str) -> str | None:
    try:
        return conformance.run(case, examiner.send, workspace, exact_errors=False)
    except (ValueError, Unreachable) as error:
        if isinstance(error, Unreachable) and not error.details.get("connected"):
            raise
        return str(error)


def _check(arguments: Arguments) -> int:
    examiner = _Examiner(_Exact(arguments.url, _token_for(arguments.url)))
    workspace = arguments.workspace or _workspace(examiner)
    faults = {case.name: _fault(case, examiner, workspace) for case in conformance.load("base")}
    passed = sum(fault is None for fault in faults.values())
    if arguments.json:
        print_json([{"case": name, "passed": not fault, "fault": fault} for name, fault in faults.items()])
    else:
        rows = ([name, "FAIL" if fault else "pass", fault or ""] for name, fault in faults.items())
        print_table(rows, ["CASE", "RESULT", "FAULT"])
        print(f"\n{passed} of {len(faults)} passed")
    return int(passed < len(faults))


COMMANDS = {"conformance": Command(_check, _define, failure=2)}
