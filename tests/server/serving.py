"""What the tests of the daemon's own life share."""

import json
import signal
import socket

from prometheus_client.parser import text_string_to_metric_families

from tests.conftest import NATIVE
from tests.rig import eventually
from tests.rig.daemon import run


def refusal(folder, *flags, env=None, prefix=()):
    """What a daemon says that must not start."""
    command = [*prefix, *NATIVE.command("sandboxd", "serve", "--state-dir", folder / "state", *flags)]
    done = run(command, env=NATIVE.env(folder) | {"SANDBOXD_LISTEN": "127.0.0.1:0"} | (env or {}))
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def records(daemon):
    return [json.loads(line) for line in daemon.log.split("\n")[:-1]]


def reload(daemon):
    """Send SIGHUP, and return the daemon's summary."""

    def summaries():
        return [each["message"] for each in records(daemon) if each["message"].startswith("reloaded")]

    before = len(summaries())
    daemon.process.send_signal(signal.SIGHUP)
    return eventually(lambda: summaries()[before:])[0]


def samples(daemon):
    """Each sample's value, by its name and then its labels' values, in the order of the labels' names."""
    families = text_string_to_metric_families(daemon.http("GET", "/metrics").body.decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def connect(daemon, source="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", int(daemon.url.rpartition(":")[2])), 30, (source, 0))


def until_closed(connection):
    received = b""
    try:
        while data := connection.recv(1 << 16):
            received += data
    except ConnectionResetError:
        pass
    return received
