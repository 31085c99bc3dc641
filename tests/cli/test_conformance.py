import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sandboxd.client import conformance

pytestmark = pytest.mark.native
CASES = len(conformance.load("base"))


class Sloppy(BaseHTTPRequestHandler):
    """Another server, which answers a command with too little and the rest with no body."""

    def do_POST(self):
        self.server.seen.add((self.path, self.headers["Authorization"]))
        op = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["op"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"stdout": "\\u001b[2J"}' * (op != "read"))

    def log_message(self, *_):
        pass


def test_the_daemon_passes_and_nothing_is_left(daemon, session):
    done = daemon.run("sandbox", "conformance", session.url)
    assert done.returncode == 0 and done.stdout.endswith(f"{CASES} of {CASES} passed\n"), done.stdout
    assert session.readdir() == []


def test_another_servers_faults_are_named_and_it_never_sees_the_daemons_token(daemon):
    with HTTPServer(("127.0.0.1", 0), Sloppy) as server:
        server.seen = set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        done = daemon.run(
            "sandbox", "conformance", "--json", f"http://127.0.0.1:{server.server_port}/v1/session?a=b"
        )
        server.shutdown()
    faults = [case["fault"] for case in json.loads(done.stdout) if not case["passed"]]
    assert done.returncode == 1 and server.seen == {("/v1/session?a=b", None)}
    assert any("not JSON" in fault for fault in faults) and any("expected" in fault for fault in faults)


def test_a_wrong_token_or_address_is_one_line(daemon):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url, cause in (
            (daemon.url, "SANDBOX_TOKEN"),
            (f"http://127.0.0.1:{closed.getsockname()[1]}", "cannot reach"),
        ):
            done = daemon.run("sandbox", "conformance", url, env={"SANDBOX_TOKEN": "wrong"})
            assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr
