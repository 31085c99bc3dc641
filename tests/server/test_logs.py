"""The log: its two forms, request ids, and what must never be in it."""

import gzip
import json
import logging
import os
import pty
import subprocess

import pytest

from sandboxd.cli.logs import JsonFormatter, TextFormatter
from tests.conftest import NATIVE
from tests.server.serving import connect, records, until_closed

pytestmark = pytest.mark.native


def test_a_failed_request_is_found_by_its_id(daemon):
    answer = daemon.http("POST", "/sessions/none", {"op": "exists", "path": "."})
    [line] = [each for each in records(daemon) if each.get("requestId") == answer.headers["X-Request-Id"]]
    expected = {
        "level": "info",
        "method": "POST",
        "route": "/sessions/{id}",
        "status": 404,
        "subject": "default",
    }
    assert line.items() >= expected.items()


def test_a_callers_own_id_is_kept_if_it_is_plain(daemon):
    def echoed(given):
        body = {"op": "exec", "command": "true", "stream": True}
        return daemon.http("POST", "/session", body, headers={"X-Request-Id": given}).headers["X-Request-Id"]

    assert echoed("trace-7") == "trace-7"
    assert "trace" not in echoed('trace "7"')


def test_nothing_that_a_caller_sends_is_logged_even_at_debug(start):
    daemon, word = start("--log-level", "debug"), "private_word"
    child = daemon.http("POST", "/tokens", {}).body["token"]
    daemon.http("POST", "/session", {"op": "exec", "command": f"echo {word}", "env": {"A": word}}, child)
    daemon.http("POST", "/session", {"op": "write", "path": word, "content": word})
    daemon.http("GET", f"/sessions/{word}/file?path={word}")
    daemon.http("DELETE", f"/tokens/{child}")
    daemon.http("GET", f"/{word}", token=word)
    bearer = f"Authorization: Bearer {daemon.token}"
    post = "POST /session HTTP/1.1\r\nHost: x\r\nConnection: close\r\n"
    broken = gzip.compress(word.encode())[:12].decode("latin-1") + word
    for malformed in (
        f"GET / HTTP/1.1\r\n{bearer}\0\r\n\r\n",
        f"GET / HTTP/1.1\r\n {bearer}\r\n\r\n",
        f"GET / HTTP/1.1\r\n{bearer}{'x' * 40_000}\r\n\r\n",
        f"GET /?{daemon.token} x HTTP/1.1\r\n\r\n",
        f"GET http://[{daemon.token}/ HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n",
        f"{word} {daemon.token}\r\n\r\n",
        f"{post}{bearer}\r\nTransfer-Encoding: chunked\r\n\r\n{word}\r\n",
        f"{post}Content-Encoding: gzip\r\nContent-Length: {len(broken)}\r\n\r\n{broken}",
        f"{post}Expect: {word}\r\n\r\n",
    ):
        with connect(daemon) as connection:
            connection.sendall(malformed.encode("latin-1"))
            answer = until_closed(connection)
        assert answer[9:10] == b"4" and daemon.token.encode() not in answer, malformed[:60]
    daemon.stop()
    assert [secret for secret in (word, child, daemon.token, "Traceback") if secret in daemon.log] == []
    assert any(each.get("status") == 200 for each in records(daemon))


@pytest.mark.slow
def test_a_terminal_gets_text(scratch):
    ours, theirs = pty.openpty()
    command = NATIVE.command("sandboxd", "serve", "--listen", "127.0.0.1:0", "--state-dir", scratch / "state")
    with subprocess.Popen(command, env=NATIVE.env(scratch), stderr=theirs) as process, open(ours) as terminal:
        os.close(theirs)
        try:
            line = next(line for line in terminal if "listening" in line)
        finally:
            process.terminate()
    assert line[9:].startswith("listening on http://127.0.0.1:")


@pytest.mark.parametrize("formatter", [JsonFormatter(), TextFormatter()])
def test_a_fault_is_logged_by_type_and_stack_and_stays_text(formatter):
    try:
        raise KeyError("private word")
    except KeyError as error:
        details = {"msg": "at \x1b[2J\nhere", "exc_info": (KeyError, error, None), "levelno": logging.ERROR}
    text = formatter.format(logging.makeLogRecord(details | {"levelname": "ERROR"}))
    assert "KeyError" in text and "test_logs.py" in text
    assert "private" not in text and "\x1b" not in text and "\nhere" not in text
    assert isinstance(formatter, TextFormatter) or json.loads(text)["level"] == "error"
