"""HTTPS, with every client."""

import asyncio

import pytest
from cryptography.hazmat.primitives import serialization

import sandboxd
from sandboxd.errors import Unreachable
from tests.conftest import NATIVE, open_folder
from tests.rig.certificates import issue
from tests.rig.daemon import Daemon
from tests.server.serving import connect, refusal, reload, until_closed


@pytest.fixture(scope="module")
def secure():
    with open_folder() as folder:
        cert, key, ca = issue(folder)
        with Daemon(NATIVE, folder, "--tls-cert", cert, "--tls-key", key) as daemon:
            yield daemon, str(ca)


def test_the_client_trusts_the_given_authority(secure):
    daemon, ca = secure
    with daemon.client(ca=ca).create() as session:
        assert session.url.startswith(f"{daemon.url}/sessions/") and daemon.url.startswith("https://")
        session.write("big", data := bytes(range(256)) * 20_000)
        assert session.read_bytes("big") == data
        assert session.shell("echo hi").stdout == "hi\n"


def test_the_async_client_trusts_the_given_authority(secure):
    daemon, ca = secure

    async def use():
        async with sandboxd.AsyncClient(daemon.url, daemon.token, ca=ca) as client:
            return (await client.session().shell("echo hi")).stdout

    assert asyncio.run(use()) == "hi\n"


def test_the_command_line_takes_the_authority_from_the_environment(secure):
    daemon, ca = secure
    assert daemon.run("sandbox", "exec", "echo hi", env={"SANDBOX_CA": ca}).stdout == "hi\n"
    assert "certificate verify failed" in daemon.run("sandbox", "exec", "echo hi").stderr


def test_another_authority_is_not_trusted(secure, scratch):
    with pytest.raises(Unreachable, match="certificate verify failed"):
        secure[0].client(ca=str(issue(scratch)[2])).status()


def test_plain_http_gets_nothing_from_a_tls_port(secure):
    with connect(secure[0]) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n")
        assert b"HTTP" not in until_closed(connection)


@pytest.mark.native
def test_sighup_renews_the_certificate_and_a_bad_one_keeps_the_old(start, scratch):
    cert, key, ca = issue(scratch)
    old_ca = ca.rename(scratch / "old.ca")
    daemon = start("--tls-cert", cert, "--tls-key", key)
    connected = daemon.client(ca=str(old_ca))
    connected.status()

    issue(scratch)
    assert reload(daemon) == "reloaded"
    assert daemon.client(ca=str(ca)).status() and connected.status()
    with pytest.raises(Unreachable):
        daemon.client(ca=str(old_ca)).status()

    issue(scratch, "other")[0].rename(cert)  # as when the certificate is written, and its key not yet
    assert reload(daemon) == "reloaded all but the certificate"
    assert daemon.client(ca=str(ca)).status()


@pytest.mark.native
@pytest.mark.slow
def test_one_file_may_hold_both_as_windows_saves_it(start, scratch):
    cert, key, ca = issue(scratch)
    cert.write_bytes(b"\xef\xbb\xbf" + (cert.read_bytes() + key.read_bytes()).replace(b"\n", b"\r\n"))
    assert start("--tls-cert", cert).client(ca=str(ca)).status()


@pytest.mark.slow
def test_a_key_that_cannot_be_used_is_named(scratch):
    cert, key, _ = issue(scratch)
    assert "cannot read /nowhere.key" in refusal(scratch, "--tls-cert", cert, "--tls-key", "/nowhere.key")
    locked = serialization.load_pem_private_key(key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )
    key.write_bytes(locked)
    assert f"{key} has a passphrase" in refusal(scratch, "--tls-cert", cert, "--tls-key", key)
