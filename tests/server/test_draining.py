"""SIGTERM: what may finish, what may not begin, and what is cut short."""

import signal
import time

import pytest

import sandboxd
from sandboxd.errors import GuestLost
from tests.rig import eventually
from tests.rig.daemon import processes_named, unique_sleep
from tests.server.serving import connect

pytestmark = pytest.mark.native


@pytest.fixture
def running(start):
    """Start a daemon and a streamed command on it, through a client that outlives the daemon."""
    clients = []

    def begin(command, *flags):
        daemon = start(*flags)
        clients.append(sandboxd.Client(daemon.url, daemon.token))
        session = clients[-1].session()
        events = session.stream(command, stdin_open=True)
        return daemon, session.process(next(events).id), events

    yield begin
    for client in clients:
        client.close()


def begin_to_stop(daemon):
    daemon.process.send_signal(signal.SIGTERM)
    eventually(lambda: daemon.http("GET", "/healthz").status == 503)


def test_a_command_in_flight_gets_its_input_and_finishes_while_new_ones_are_refused(running):
    daemon, process, events = running("cat", "--drain", "1h")
    begin_to_stop(daemon)
    assert daemon.http("POST", "/session", {"op": "exec", "command": "true"}).code == "unavailable"
    assert daemon.http("POST", "/sessions").code == "unavailable"
    process.input("last words", eof=True)
    assert b"".join(event.data or b"" for event in events) == b"last words"
    assert daemon.process.wait(60) == 0


def test_an_upload_in_flight_finishes(start):
    daemon = start("--drain", "1h")
    workspace = daemon.state / "sessions" / daemon.http("GET", "/sessions/default").body["id"] / "workspace"
    with connect(daemon) as connection:
        connection.sendall(
            b"PUT /sessions/default/file?path=late HTTP/1.1\r\nHost: x\r\nContent-Length: 6\r\n"
            + f"Authorization: Bearer {daemon.token}\r\n\r\none".encode()
        )
        eventually(lambda: daemon.http("GET", "/sessions/default").body["guests"])
        begin_to_stop(daemon)
        connection.sendall(b"two")
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert daemon.process.wait(60) == 0
    assert (workspace / "late").read_text() == "onetwo"


@pytest.mark.slow
def test_a_call_has_the_whole_stated_time_and_is_then_told_why(running):
    marker = unique_sleep()
    daemon, _, events = running(["sleep", marker], "--drain", "1s")
    began = time.monotonic()
    daemon.process.send_signal(signal.SIGTERM)
    with pytest.raises(GuestLost, match="the daemon is stopping"):
        list(events)
    assert time.monotonic() - began > 0.99  # no load on the machine can make it shorter
    assert daemon.process.wait(60) == 0 and not processes_named(marker)


@pytest.mark.slow
def test_a_second_signal_ends_the_wait(running):
    daemon, _, events = running("sleep 600", "--drain", "1h")
    begin_to_stop(daemon)
    daemon.process.send_signal(signal.SIGINT)
    with pytest.raises(GuestLost):
        list(events)
    assert daemon.process.wait(60) == 0


@pytest.mark.slow
def test_idle_connections_and_background_processes_hold_nothing_up(start):
    daemon = start("--drain", "1h")
    daemon.client().session().spawn("sleep 600")
    with connect(daemon):
        daemon.process.send_signal(signal.SIGTERM)
        assert daemon.process.wait(60) == 0
