import os
import signal
import sys

import pytest

from sandboxd.adapters.lease import Lease
from sandboxd.errors import BadRequest
from tests.rig import eventually
from tests.rig.daemon import run

pytestmark = pytest.mark.native
_HOLD = """
import os
from sandboxd.adapters.lease import Lease
lease = Lease({})
print(lease.session.id, flush=True)
{}
"""


def exists(client, id):
    return id in {session["id"] for session in client.sessions()}


def held_by_a_program(daemon, options="", ending=""):
    env = os.environ | {"SANDBOX_URL": daemon.url, "SANDBOX_TOKEN": daemon.token}
    return run([sys.executable, "-c", _HOLD.format(options, ending)], env=env)


def test_the_ttl_is_renewed_until_the_lease_is_closed(daemon, client):
    with Lease(url=daemon.url, token=daemon.token, ttl=8) as lease:
        first = lease.session.info()["expiresUnixMs"]
        eventually(lambda: lease.session.info()["expiresUnixMs"] > first)
    assert not exists(client, lease.session.id)


def test_a_dropped_lease_destroys_its_session(daemon, client):
    id = Lease(url=daemon.url, token=daemon.token).session.id
    eventually(lambda: not exists(client, id))


def test_a_program_that_exits_leaves_nothing(daemon, client):
    done = held_by_a_program(daemon)
    assert (done.returncode, done.stderr) == (0, "") and not exists(client, done.stdout.strip())


def test_a_program_that_is_killed_leaves_its_session_to_the_ttl(daemon, client):
    done = held_by_a_program(daemon, "ttl=600", "os.kill(os.getpid(), 9)")
    assert done.returncode == -signal.SIGKILL
    info = client.session(done.stdout.strip()).info()
    client.session(info["id"]).destroy()
    assert round((info["expiresUnixMs"] - info["createdUnixMs"]) / 60_000) == 10


def test_a_session_that_was_given_or_named_is_only_borrowed(daemon, session):
    named = {"url": session.url, "token": daemon.token}, {"url": daemon.url, "token": session.token()}
    for lease in (Lease(session), *(Lease(**options) for options in named)):
        with lease:
            assert lease.session.info()["id"] == session.id
    assert session.info()["expiresUnixMs"] is None


def test_a_policy_narrows_a_borrowed_session_too(daemon, session):
    with (
        Lease(url=session.url, token=daemon.token, policy="read_only") as lease,
        pytest.raises(PermissionError),
    ):
        lease.session.write("a", "")


def test_an_embedded_folder_is_worked_in_and_kept(flavour, scratch):
    with Lease(workspace=scratch) as lease:
        lease.session.write("made", "kept")
    assert (scratch / "made").read_text() == "kept"


def test_options_that_would_be_ignored_are_refused(daemon, session):
    with pytest.raises(BadRequest, match="embedded"):
        Lease(url=daemon.url, token=daemon.token, workspace=".")
    with pytest.raises(TypeError, match="polcy"):
        Lease(polcy="read_only")
    with pytest.raises(TypeError, match="policy"):
        Lease(session, policy="read_only")
