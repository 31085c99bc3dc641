"""One daemon with rules, which the tests of oversight share, and an approver for it."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import NATIVE, open_folder
from tests.rig import eventually
from tests.rig.daemon import Daemon

PROFILE = """
[[rules]]
decision = "deny"
command = "git push"
reason = "releases go through CI"

[[rules]]
decision = "ask"
command = "touch"
reason = "it makes files"
"""


class Admin:
    def __init__(self, daemon, subject="ops"):
        self.daemon, self.token = daemon, daemon.new_token("--admin", "--subject", subject)

    def http(self, method, path, body=None):
        return self.daemon.http(method, path, body, self.token)

    def run(self, *argv):
        return self.daemon.run("sandbox", "approvals", *argv, env={"SANDBOX_TOKEN": self.token})

    def pending(self, session):
        return [r for r in self.http("GET", "/approvals").body["pending"] if r["session"] == session.id]

    def next(self, session):
        return eventually(lambda: self.pending(session))[0]

    def answer(self, request, decision="approve", **more):
        return self.http("POST", f"/approvals/{request['id']}", {"decision": decision, **more})

    def record(self, session, **wanted):
        """The session's first record with these values, once it is written."""

        def find():
            for record in self.http("GET", "/audit?limit=1000").body:
                if (wanted | {"session": session.id}).items() <= (record | record["metadata"]).items():
                    return record

        return eventually(find)


@pytest.fixture(scope="package")
def ruled():
    with open_folder() as folder, Daemon(NATIVE, folder, profile=PROFILE) as daemon:
        yield daemon


@pytest.fixture(scope="package")
def admin(ruled):
    return Admin(ruled)


@pytest.fixture
def meanwhile():
    """Start a call that will wait, and return its future."""
    with ThreadPoolExecutor() as pool:
        yield pool.submit


@pytest.fixture
def agent(ruled, meanwhile):
    """It is destroyed first, which ends any call of its that still waits."""
    with ruled.client().create() as session:
        yield session


@pytest.fixture
def port():
    """Of a web server on loopback, whose every answer is 501."""
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()
